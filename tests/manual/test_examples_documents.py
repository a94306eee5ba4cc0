"""The document service, by the commands of its compose file, through a deploy and a segfault."""

import contextlib
import io
import os
import re
import shutil

import pytest
import support.browser
from PIL import Image
from playwright.sync_api import expect
from support import ROOT, until
from support.cli import Project
from support.web import uvicorn

import bulkheads

pytestmark = pytest.mark.slow

browser = support.browser.browser
EXAMPLE = ROOT / "examples" / "documents"
HOLD = """        folder, number = place
"""


def pdf(texts):
    """With no table of offsets, which PDFium makes for itself."""
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * place} 0 R" for place in range(len(texts)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(texts)}/Kids[{kids}]>>"]
    for text in texts:
        drawing = f"BT /F 12 Tf 20 100 Td ({text}) Tj ET"
        page = (
            f"/Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Resources{font}/Contents {len(objects) + 2} 0 R"
        )
        objects += [f"<<{page}>>", f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream"]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF\n".encode()


@pytest.fixture
def service(tmp_path):
    """The web workers come up first. Each second page waits while the file `hold` is there."""
    folder = tmp_path / "documents"
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns(".bulkheads", "data", "__pycache__"))
    waiting = (
        "        while number == 2 and (DATA.parent / 'hold').exists(): __import__('time').sleep(0.01)\n"
    )
    (folder / "workers.py").write_text((folder / "workers.py").read_text().replace(HOLD, HOLD + waiting))
    (folder / "hold").touch()
    with contextlib.closing(Project(folder)) as cli, uvicorn(folder, workers=3) as (_, client, log):
        yield cli, client
        assert "Traceback" not in log.read_text()


def test_the_compose_file_runs_the_commands_that_are_tested():
    commands = re.findall(r"command: \[(\w+), \"?([\w:]+)", (EXAMPLE / "compose.yaml").read_text())
    assert commands == [("bulkheads", "run"), ("uvicorn", "app:app")]


def test_every_upload_ends_once_through_a_deploy_and_a_segfault(service):
    cli, client = service

    def upload(data):
        response = client.post("/uploads", files={"file": ("a.pdf", data)}, headers={"connection": "close"})
        assert response.status_code == 202
        return response.json()["id"]

    def get(path):
        return client.get(path, headers={"connection": "close"})

    texts = [[f"upload {number} page {page}" for page in range(6)] for number in range(12)]
    jobs = [upload(pdf(each)) for each in texts[:6]]
    assert get(f"/uploads/{jobs[0]}").json()["state"] == "queued"
    cli.detach()
    jobs += [upload(pdf(each)) for each in texts[6:]]
    unreadable = upload(b"not a PDF")
    assert [upload(pdf(each)) for each in texts] == jobs
    with bulkheads.connect(cli.state_dir) as node:
        until(
            lambda: (
                sum(work.kind == "read" and work.for_s > 1 for work in node.status()["pages"].handling) == 4
            )
        )
        assert any((get(f"/uploads/{job}").json()["progress"] or {}).get("total") == 6 for job in jobs)
        assert node.inject_fault("segfault", "pages")
        until(lambda: node.events(kind="crashed"))
        workers = cli.folder / "workers.py"
        workers.write_text(workers.read_text().replace("THUMBNAIL_PIXELS = 160", "THUMBNAIL_PIXELS = 80"))
        (old,), deploy = node.status()["reports"].pids, cli.spawn("reload")
        until(lambda: node.status()["reports"].pids not in ([old], []), 60)
        (cli.folder / "hold").unlink()
        assert deploy.wait(60) == 0
        node.drain(60)
        reports = [get(f"/uploads/{job}/report").json() for job in jobs]
        assert [[page["text"] for page in report["pages"]] for report in reports] == texts
        thumbnails = [
            get(f"/files/{page['thumbnail']}").content for report in reports for page in report["pages"]
        ]
        assert {Image.open(io.BytesIO(data)).width for data in thumbnails} == {80, 160}
        assert node.history.state("reports") == {"uploads": 12, "pages": 72}
        assert (node.count(kind="build"), node.count(kind="build", state="handled")) == (13, 12)
        assert get(f"/uploads/{unreadable}").json() == {
            "state": "dead",
            "progress": None,
            "reason": "unreadable",
        }
        assert (get("/uploads/nothing").status_code, get(f"/uploads/{unreadable}/report").status_code) == (
            404,
            409,
        )

        assert [(timer.kind, timer.cron) for timer in node.history.timers()] == [("clean_up", "30 3 * * *")]
        os.utime(next((cli.folder / "data").iterdir()), (0, 0))
        assert (node.ref("reports").call("clean_up", 7), len(os.listdir(cli.folder / "data"))) == (1, 12)


def test_the_page_shows_progress_and_then_the_report(service, browser):
    cli, client = service
    cli.detach()
    with browser.new_page() as page:
        page.goto(str(client.base_url))
        file = {
            "name": "<b>x.pdf",
            "mimeType": "application/pdf",
            "buffer": pdf(["one", "two words", "three"]),
        }
        page.locator("input").set_input_files(file)
        expect(page.locator("section p")).to_have_text("2 of 3", timeout=60_000)
        (cli.folder / "hold").unlink()
        expect(page.locator("section p")).to_have_text("3 pages, 4 words", timeout=60_000)
        assert (page.locator("img").count(), page.locator("h2").inner_text()) == (3, "<b>x.pdf")
