"""Gather the site's sources in build/manual, where mkdocs.yml looks for them.

They keep the repository's layout, so that one relative link serves the site and a git host.
Notebooks become Markdown pages, with their saved outputs.
"""

import re
import shutil
from pathlib import Path

from nbconvert import MarkdownExporter
from nbconvert.writers import FilesWriter

ROOT = Path(__file__).parents[1]
STAGE = ROOT / "build" / "manual"
PUBLISHED = [
    "README.md",
    "CHANGELOG.md",
    "docs/**/*.md",
    "docs/site.css",
    "docs/images/*",
    "models/*.py",
    "benchmarks/**/*.py",
    "benchmarks/results/*",
    "reports/**/*",
]
UNPUBLISHED_FOLDERS = {"__pycache__", "cells"}


def copy(path: Path) -> None:
    relative = path.relative_to(ROOT)
    if path.is_file() and UNPUBLISHED_FOLDERS.isdisjoint(relative.parts):
        (STAGE / relative.parent).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, STAGE / relative)


def convert(notebook: Path) -> None:
    text, resources = MarkdownExporter().from_filename(
        str(notebook), resources={"output_files_dir": notebook.stem}
    )
    FilesWriter(build_directory=str(STAGE / "notebooks")).write(text, resources, notebook.stem)


def link_to_converted_notebooks(page: Path) -> None:
    text = re.sub(r"(\]\([\w./-]+)\.ipynb\b", r"\1.md", page.read_text("utf-8"))
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    if STAGE.exists():
        shutil.rmtree(STAGE)
    for pattern in PUBLISHED:
        for path in ROOT.glob(pattern):
            copy(path)
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        convert(notebook)
    for page in STAGE.rglob("*.md"):
        link_to_converted_notebooks(page)
