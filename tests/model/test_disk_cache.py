import os
import subprocess
import sys

import pytest

import bayesuq as bq
from bayesuq._runtime import disk_cache

PROGRAM = """
import sys, jax, numpyro, numpyro.distributions as dist, bayesuq as bq
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
bq.cache_compilation(sys.argv[1])
draws = bq.fit(lambda: numpyro.sample("x", dist.Gamma(3, 1)), {}, "map").draws["x"]
print(events.count("/jax/compilation_cache/cache_hits"), draws[0])
"""


@pytest.mark.slow
def test_a_later_process_reads_the_compiled_code(tmp_path):
    (first_hits, first), (hits, second) = (
        subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path], text=True).split()
        for _ in range(2)
    )
    assert int(first_hits) == 0 < int(hits)
    assert first == second
    assert float(second) == pytest.approx(2)


def test_only_the_entries_used_longest_ago_are_pruned(tmp_path, monkeypatch):
    (folder := tmp_path / "compiled").mkdir()
    for age, name in enumerate(["new-cache", "middle-cache", "old-cache", "notes.txt"]):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (100 - age, 100))
    monkeypatch.setattr(disk_cache, "_MAX_BYTES", 25)
    assert bq.cache_compilation(tmp_path) == folder
    assert sorted(os.listdir(folder)) == ["middle-cache", "new-cache", "notes.txt"]


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(bq.DataError, match=r"Cannot keep compiled code in .*file"):
        bq.cache_compilation(tmp_path / "file")


RESTARTED = """
import sys, jax, numpyro, numpyro.distributions as dist, bayesuq as bq
events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
def mode(shape):
    return bq.fit(lambda: numpyro.sample("x", dist.Gamma(shape, 1)), {}, "map").draws["x"][0]
print(mode(float(sys.argv[1])), sum("backend_compile" in event for event in events))
assert jax.config.jax_compilation_cache_dir is None
"""


@pytest.mark.long
def test_a_restarted_process_compiles_nothing_unless_the_model_or_a_file_changed(tmp_path):
    environment = {n: v for n, v in os.environ.items() if "CACHE" not in n}

    def run(shape):
        command = [sys.executable, "-c", RESTARTED, str(shape)]
        output = subprocess.check_output(command, env=environment | {"BAYESUQ_CACHE_DIR": tmp_path})
        mode, count = output.split()
        assert float(mode) == pytest.approx(shape - 1)
        return int(count)

    assert run(3) > 0 == run(3)
    largest = max((tmp_path / "compiled").iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-9])
    assert run(5) > 0
