"""Running one contestant in a fresh process, so that nothing is cached and memory is its own."""

import hashlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from platformdirs import user_cache_path

ROOT = Path(__file__).parents[1]
KEPT = user_cache_path("bayesuq") / "measurements"
CAP_SECONDS = 300


def measure(function: Callable[..., dict], *arguments, cap: float = CAP_SECONDS) -> dict:
    """What `function(*arguments)` returns in a fresh process, with its `peak_mb` and `status`.

    The function lives in a module of this package, imports what it needs, and times itself with
    `timed`. A run that passes `cap` seconds or raises gives only a `status` that says so.
    An answer in `KEPT` is reused, unless it is bayesuq's and the source has changed since.
    """
    job = [function.__module__, function.__name__, arguments]
    path = KEPT / f"{hashlib.sha256(json.dumps(job).encode()).hexdigest()}.json"
    source = _source_hash()
    answer = json.loads(path.read_text()) if path.exists() else {}
    if not answer or (answer["is_ours"] and answer["source"] != source):
        answer = {"is_ours": True, "source": source} | _in_fresh_process(job, cap)
        KEPT.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(answer))
    return {name: value for name, value in answer.items() if name not in ("is_ours", "source")}


def _source_hash() -> str:
    files = sorted((ROOT / "bayesuq").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _in_fresh_process(job: list, cap: float) -> dict:
    environment = {
        name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name
    } | {"BAYESUQ_CACHE": "0"}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        try:
            process = subprocess.run(
                [sys.executable, "-m", "benchmarks.harness", json.dumps([*job, str(answer)])],
                cwd=ROOT,
                env=environment,
                capture_output=True,
                text=True,
                timeout=cap,
            )
        except subprocess.TimeoutExpired:
            return {"status": f"stopped at {cap:g} s"}
        if process.returncode:
            print(process.stderr[-2000:], file=sys.stderr)
            return {"status": f"failed with exit status {process.returncode}"}
        return {"status": "finished", **json.loads(answer.read_text())}


@contextmanager
def timed() -> Iterator[dict]:
    """Gives a dict that holds the block's wall `seconds` and `cpu_seconds` once it ends."""
    times: dict[str, float] = {}
    wall, cpu = time.perf_counter(), time.process_time()
    yield times
    times.update(seconds=time.perf_counter() - wall, cpu_seconds=time.process_time() - cpu)


def peak_mb() -> float:
    """This process's largest resident memory so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    module, name, given, path = json.loads(sys.argv[1])
    result = getattr(import_module(module), name)(*given)
    result = {"peak_mb": peak_mb(), "is_ours": "bayesuq._model" in sys.modules, **result}
    Path(path).write_text(json.dumps(result, default=lambda x: x.item()))
