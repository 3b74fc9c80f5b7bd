"""The manual's `python` blocks, the docstrings' examples and the notebooks run."""

import doctest
import json
import os
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from PIL import Image

from tests.docs.test_reference import PUBLIC

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def examples(page):
    return "\n".join(blocks(page))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(page)]


@pytest.mark.docs
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_the_notebook_runs_and_draws_its_figures(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.chdir(tmp_path)
    notebook = nbformat.read(path, as_version=4)
    saved = count_figures(notebook)
    assert count_figures(nbclient.execute(notebook)) == saved > 0


@pytest.mark.docs
@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_runs_and_draws_its_pictures(page, tmp_path, monkeypatch):
    program = examples(page)
    if not re.search(r"^(import|from) bayesuq", program, re.MULTILINE):
        program = blocks(ROOT / "docs" / "fitting.md")[0] + program
    monkeypatch.chdir(tmp_path)
    plt.close("all")
    exec(program, {"__name__": "__main__"})

    pictures = re.findall(r"\]\((images/\S+\.png)\)", page.read_text("utf-8"))
    assert len(plt.get_fignums()) == len(pictures)
    if os.environ.get("SAVE_PICTURES"):
        for number, picture in zip(plt.get_fignums(), pictures, strict=True):
            save_picture(plt.figure(number), page.parent / picture)


def save_picture(figure, path):
    figure.savefig(path, dpi=120, bbox_inches="tight")
    Image.open(path).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path)


@pytest.fixture(scope="module")
def shared_names():
    """What the top of the API reference defines for every docstring."""
    names = {"__name__": "__main__"}
    exec(examples(ROOT / "docs" / "api" / "index.md"), names)
    return names


@pytest.mark.docs
@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_gives_what_it_shows(name, shared_names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for docstring in doctest.DocTestFinder().find(PUBLIC[name], name, globs=shared_names):
        runner.run(docstring)
    plt.close("all")
    assert not runner.failures


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_the_notebook_is_saved_with_clean_outputs(path):
    notebook = json.loads(path.read_text("utf-8"))
    counts = [cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1))
    # Progress bars, and warnings with their paths, go to stderr.
    assert not [output for output in outputs(notebook) if output.get("name") == "stderr"]


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def count_figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))
