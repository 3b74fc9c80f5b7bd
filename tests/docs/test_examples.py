"""The manual's `python` blocks and the notebooks run. Fragments are marked `py` instead."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def programs():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = re.findall(
            r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
        )
        if blocks:
            marks = [] if page.name == "README.md" else [pytest.mark.slow]
            yield pytest.param("\n".join(blocks), id=page.name, marks=marks)
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        cells = json.loads(notebook.read_text("utf-8"))["cells"]
        code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        yield pytest.param(code, id=notebook.name, marks=pytest.mark.slow)


@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize("program", list(programs()))
def test_the_example_runs(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(program, names)
    assert names.keys() & {"bq", "metrics"}
