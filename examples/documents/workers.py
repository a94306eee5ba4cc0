"""The background work: a pool that runs PDFium and Pillow, and one actor that joins its results."""

import shutil

import pypdfium2
from pydantic import BaseModel
from shared import DATA, Page, Report, Upload

from bulkheads import Actor, Reject, handler

THUMBNAIL_PIXELS = 160


class Pages(Actor):
    @handler(timeout_s=30, reject_on=pypdfium2.PdfiumError)
    def count(self, folder: str) -> int:
        with pypdfium2.PdfDocument(DATA / folder / "original") as document:
            return len(document)

    @handler(timeout_s=30, reject_on=pypdfium2.PdfiumError)
    def read(self, place: tuple[str, int]) -> Page:
        """It writes the same file each time, so a second attempt does no harm."""
        folder, number = place
        with pypdfium2.PdfDocument(DATA / folder / "original") as document:
            page = document[number - 1]
            image = page.render(scale=2 * THUMBNAIL_PIXELS / max(page.get_size())).to_pil()
            image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
            image.save(DATA / folder / f"{number}.png")
            return Page(
                number=number, thumbnail=f"{folder}/{number}.png", text=page.get_textpage().get_text_bounded()
            )


class Totals(BaseModel):
    uploads: int = 0
    pages: int = 0


class Reports(Actor):
    state: Totals

    @handler
    def build(self, upload: Upload) -> Report:
        """Each `map` parks this message, so the one process serves any number of uploads."""
        pool = self.ctx.ref("pages")
        (count,) = pool.map(Pages.count, [upload.folder], priority="high")
        if count.value is None:
            raise Reject("This is not a PDF that can be read.", reason="unreadable")
        results = pool.map(Pages.read, [(upload.folder, n) for n in range(1, count.value + 1)])
        pages = [result.value or Page(number=n, problem=result.reason) for n, result in enumerate(results, 1)]
        self.state.uploads += 1
        self.state.pages += len(pages)
        return Report(name=upload.name, words=sum(len(page.text.split()) for page in pages), pages=pages)

    @handler
    def clean_up(self, days: float) -> int:
        old = [
            folder for folder in DATA.glob("*/") if folder.stat().st_mtime < self.ctx.now() - days * 86_400
        ]
        for done, folder in enumerate(old, 1):
            shutil.rmtree(folder)
            self.ctx.progress(done, len(old))
        return len(old)
