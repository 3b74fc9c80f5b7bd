"""Real workers on the loopback interface give the local run's numbers."""

import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import bayesuq as bq
from tests.studies.example import Example, numbers

pytestmark = pytest.mark.usefixtures("no_figures")
DATA = {"x": np.linspace(0, 1, 40), "y": np.cos(np.arange(40))}


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("bayesuq._studies.outputs.draw_figures", lambda summary: [])


@pytest.fixture(scope="module")
def client():
    options = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def example(tmp_path):
    example = Example(tmp_path)
    example.edit("splits = 2", 'splits = 2\nreference = "exact"')
    return example


def notebook_model(example, monkeypatch):
    """A model of no module, which reads a file that no worker can import."""
    monkeypatch.syspath_prepend(example.folder)
    monkeypatch.delitem(sys.modules, "prior", raising=False)
    namespace = {"__name__": "__main__"}
    exec((example.folder / "model.py").read_text(), namespace)
    return namespace["model"]


def study_while_killing_a_worker(example, executor):
    example.add('slow = { method = "method.py:Exact", fault = "hang" }')
    (example.folder / "trap").touch()
    ended = threading.Event()

    def kill():
        while not ended.wait(0.1):
            if (example.folder / "pid").exists():
                return os.kill(int((example.folder / "pid").read_text()), signal.SIGKILL)

    threading.Thread(target=kill).start()
    try:
        return bq.study(example.path, executor=executor)
    finally:
        ended.set()


def assert_same_as_local(result, example):
    local = bq.study(example.path, out=example.folder / "local")
    pd.testing.assert_frame_equal(numbers(result), numbers(local), check_exact=True)


@pytest.mark.slow
def test_a_study_on_dask_gives_the_local_numbers(client, example):
    example.edit("splits = 2", "splits = 1")
    assert_same_as_local(bq.study(example.path, executor=client.get_executor()), example)


@pytest.mark.slow
def test_a_killed_dask_worker_loses_nothing(client, example):
    result = study_while_killing_a_worker(example, client.get_executor())
    assert (example.folder / "pid").exists()
    assert set(result.cells["verdict"]) == {"ok"}
    assert_same_as_local(result, example)


def test_what_cannot_be_shipped_is_refused_with_a_remedy(client, example):
    example.edit("SCALE", "import threading\nLOCK = threading.Lock()\nSCALE", "prior.py")
    with pytest.raises(bq.DataError, match="cannot be sent"):
        bq.study(example.path, executor=client.get_executor())
    with pytest.raises(bq.DataError, match=r"get_executor\(\)"):
        bq.study(example.path, executor=client)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dask", "processes", "threads"])
def test_compare_and_sbc_ship_a_notebooks_model(kind, request, example, monkeypatch):
    if kind == "dask":
        executor = request.getfixturevalue("client").get_executor()
    elif kind == "processes":
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        executor.submit(int).result()  # Started now, the worker has no part of the later sys.path.
    else:
        executor = ThreadPoolExecutor(2)
    model = notebook_model(example, monkeypatch)
    exact = runpy.run_path(str(example.folder / "method.py"))["Exact"]()
    test = {name: values[::-1] + 0.01 for name, values in DATA.items()}
    with executor:
        both = (executor, None)
        far, near = (
            bq.compare(model, DATA, test, ["map"], reference=exact, executor=e) for e in both
        )
        ranks = [bq.sbc(model, DATA, exact, num_simulations=12, executor=e).ranks for e in both]
    assert "failed" not in set(far.table["verdict"])
    pd.testing.assert_frame_equal(*(r.table.drop(columns="seconds") for r in (far, near)))
    pd.testing.assert_frame_equal(*ranks)


@pytest.mark.slow
def test_a_broken_process_pool_saves_no_failure(example):
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
        pytest.raises(bq.InferenceError, match="run the study again"),
    ):
        study_while_killing_a_worker(example, executor)
    assert example.take_fits() == 3
    result = bq.study(example.path)
    assert example.take_fits() == 4
    assert_same_as_local(result, example)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--scheduler", "--workers"])
def test_the_command_runs_on_a_cluster(option, request, example, monkeypatch):
    monkeypatch.setenv("BAYESUQ_CACHE_DIR", str(example.folder / "cache"))
    value = "1" if option == "--workers" else request.getfixturevalue("client").scheduler.address
    command = [sys.executable, "-m", "bayesuq", "study", str(example.path), option, value]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "[4/4]" in done.stdout
    assert any((example.folder / "cache" / "compiled").iterdir())
    example.take_fits()
    result = bq.study(example.path)
    assert example.take_fits() == 0
    assert_same_as_local(result, example)
