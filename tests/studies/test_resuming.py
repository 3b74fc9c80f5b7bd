"""What is redone, what is kept, and what is never touched."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesuq as bq
from bayesuq._studies import user_code
from bayesuq._studies.plan import read_plan
from bayesuq._studies.store import Store
from tests.studies.example import FILES, Example, numbers

pytestmark = pytest.mark.usefixtures("no_figures")


def keys(example):
    return {key for group in read_plan(example.path).groups for key in group.keys.values()}


@pytest.mark.parametrize(
    ("name", "old", "new", "redone"),
    [
        ("study.toml", "splits = 2", 'splits = 2\ntitle = "T"\nnote = "N"\ncolumns = ["nll"]', 0),
        ("study.toml", "splits = 2", 'splits = 2\nreference = "exact"', 0),
        ("study.toml", "shift = 1.5", "shift = 1.5, num_draws = 64", 0),
        ("study.toml", "splits = 2", "splits = 3", 2),
        ("study.toml", "shift = 1.5", "shift = 2", 2),
        ("study.toml", "splits = 2", "splits = 2\nlevel = 0.8", 4),
        ("study.toml", "splits = 2", "splits = 2\nseed = 1", 4),
        ("model.py", "def model", "# A comment.\ndef model", 0),
        ("model.py", "return 1", "return 2", 0),
        ("model.py", "mean + x, 1", "mean + x, 2", 4),
        ("prior.py", "10.0", "20.0", 4),
        ("method.py", "** 0.5", "** 0.4", 4),
        ("data.py", "default_rng(split)", "default_rng(split + 0)", 0),
        ("data.py", "default_rng(split)", "default_rng(split * 7)", 2),
    ],
)
def test_a_change_redoes_the_cells_that_it_touches(example, name, old, new, redone):
    before = keys(example)
    example.edit(old, new, name)
    assert len(keys(example) - before) == redone


@pytest.mark.parametrize(("name", "old"), [("prior.py", "10.0"), ("model.py", "prior.SCALE")])
def test_a_file_that_the_model_reads_counts(example, name, old):
    example.edit(old, 'float(__import__("numpy").loadtxt(__file__ + ".txt"))', name)
    found = []
    for text in ("1", "2"):
        (example.folder / f"{name}.txt").write_text(text)
        found.append(keys(example))
    assert not found[0] & found[1]


def test_an_edit_of_bayesuq_itself_redoes_every_cell(example, tmp_path, monkeypatch):
    before = keys(example)
    for name, edit, redone in (("moved", "", 0), ("edited", "\nSTEP = 2\n", 4)):
        copy = tmp_path / name / "bayesuq"
        shutil.copytree(Path(bq.__file__).parent, copy, ignore=shutil.ignore_patterns("*.pyc"))
        with (copy / "_methods" / "laplace.py").open("a") as file:
            file.write(edit)
        monkeypatch.setattr(user_code, "__file__", str(copy / "_studies" / "user_code.py"))
        assert len(keys(example) - before) == redone


def test_an_edit_of_an_installed_method_redoes_its_cells(example, tmp_path, monkeypatch):
    found = []
    for power in ("0.5", "0.4"):
        package = tmp_path / power / "site-packages" / "their_methods"
        package.mkdir(parents=True)
        (package / "__init__.py").write_text("from .exact import Exact")
        (package / "exact.py").write_text(FILES["method.py"].replace("0.5", power))
        (example.folder / "method.py").write_text("from their_methods import Exact")
        monkeypatch.syspath_prepend(package.parent)
        found.append(keys(example))
        assert keys(example) == found[-1]
        del sys.modules["their_methods"], sys.modules["their_methods.exact"]
    assert not found[0] & found[1]


@pytest.mark.long
def test_resuming_gives_the_numbers_of_a_fresh_run_in_another_order(example, tmp_path):
    example.edit("splits = 2", "splits = [1]")
    bq.study(example.path)
    example.edit("splits = [1]", 'splits = 2\nreference = "shifted"')
    bq.study(example.path)
    example.take_fits()
    example.edit('reference = "shifted"', 'reference = "exact"')
    resumed = bq.study(example.path)
    assert example.take_fits() == 2  # The new reference, whose draws are now needed whole.
    bq.study(example.path)
    assert example.take_fits() == 0
    with ThreadPoolExecutor(2) as executor:
        fresh = bq.study(example.path, out=tmp_path / "fresh", executor=executor)
    pd.testing.assert_frame_equal(numbers(resumed), numbers(fresh), check_exact=True)


@pytest.mark.long
def test_an_edited_import_takes_effect_in_the_same_process(example):
    example.edit("mean + x, 1", "mean + x, prior.SCALE", "model.py")
    example.edit("splits = 2", "splits = 1")
    wide = bq.study(example.path).cells["region_size"]
    example.edit("10.0", "20.0", "prior.py")
    assert np.allclose(bq.study(example.path).cells["region_size"], 2 * wide, rtol=0.01)


def test_a_failure_is_a_result_but_an_interruption_and_damage_are_redone(example):
    example.edit("splits = 2", "splits = 1")
    example.edit(
        "[methods]", '[methods]\nhungry = { method = "method.py:Exact", fault = "memory" }'
    )
    example.add('broken = { method = "method.py:Exact", fault = "always" }')
    (example.folder / "trap").touch()
    with pytest.raises(bq.InferenceError, match="MemoryError"):
        bq.study(example.path)
    assert example.take_fits() == 4
    (example.folder / "trap").unlink()
    first = bq.study(example.path)
    assert example.take_fits() == 1
    assert first.cells["verdict"].tolist() == ["ok", "ok", "ok", "failed"]
    assert "ValueError: &lt;b&gt;no" in (example.out / "report.html").read_text("utf-8")

    cut, flipped = sorted((example.out / "cells").glob("*.npz"), key=os.path.getsize)[-2:]
    cut.write_bytes(cut.read_bytes()[:-100])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    with pytest.warns(UserWarning, match="damaged"):
        second = bq.study(example.path)
    assert example.take_fits() == 2
    pd.testing.assert_frame_equal(numbers(first), numbers(second))


def test_files_of_others_are_never_replaced(example):
    example.edit("splits = 2", "splits = 1")
    (example.out / "figures").mkdir(parents=True)
    (example.out / "figures" / "mine.svg").write_text("mine")
    readme = example.out / "README.md"
    for _ in ("a stranger's", "edited"):
        readme.write_text("mine")
        with pytest.raises(bq.DataError, match="did not write it"):
            bq.study(example.path)
        assert (readme.read_text(), example.take_fits()) == ("mine", 0)
        readme.unlink()
        bq.study(example.path)
        example.take_fits()
    assert (example.out / "figures" / "mine.svg").read_text() == "mine"


def test_a_cell_of_format_1_still_opens():
    store, key = Store(Path(__file__).parent / "files"), "format-1"
    assert store.holds(key, ["draws/mean"])
    cell = store.read(key, "")
    assert cell.record["verdict"] == "ok"
    assert cell.arrays["rows/nll/"].mean() == pytest.approx(cell.record["tests"][""]["nll"])


@pytest.mark.slow
def test_a_killed_command_loses_no_finished_cell(example, tmp_path):
    example.add('slow = { method = "method.py:Exact", fault = "hang" }')
    (example.folder / "trap").touch()
    command = [sys.executable, "-m", "bayesuq", "study", str(example.path)]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (example.folder / "pid").exists():
            time.sleep(0.2)
        process.send_signal(signal.SIGKILL)
    assert example.take_fits() == 3
    # Keys hold no path, so the folder can move.
    moved = Example(tmp_path / "moved")
    shutil.copy(example.path, moved.path)
    shutil.copytree(example.out, moved.out)
    assert len(bq.study(moved.path).cells) == 6
    assert moved.take_fits() == 4
