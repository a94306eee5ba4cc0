"""What the web service and the workers agree on."""

import os
from pathlib import Path

from pydantic import BaseModel

DATA = Path(os.environ.get("DOCUMENTS_DATA") or Path(__file__).with_name("data"))
STATE_DIR = os.environ.get("DOCUMENTS_STATE_DIR") or Path(__file__).with_name(".bulkheads")


class Upload(BaseModel):
    folder: str
    name: str


class Page(BaseModel):
    number: int
    thumbnail: str | None = None
    text: str = ""
    problem: str | None = None


class Report(BaseModel):
    name: str
    words: int
    pages: list[Page]
