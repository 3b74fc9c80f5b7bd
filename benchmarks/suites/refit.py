"""NUTS again on new data: its time beside NumPyro's, its memory, and the cost of one more row."""

import gc
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
import pandas as pd
import psutil
from scipy.stats import linregress

from benchmarks import samplers
from benchmarks.harness import measure, timed
from benchmarks.posteriors import load

REFITS = {"bayesuq": 200, "numpyro": 40}
GROWING = 30
SETTINGS = {"bayesuq": {}, "numpyro": {"dense_mass": True, "regularize_mass_matrix": False}}


def _is_right(draws: dict, data: dict) -> bool:
    """The prior is flat, so the slope's posterior is that of least squares."""
    exact, slopes = linregress(data["mom_iq"], data["kid_score"]), draws["beta"][..., 1]
    is_centred = abs(slopes.mean() - exact.slope) < 0.15 * exact.stderr
    return bool(is_centred and abs(slopes.std() / exact.stderr - 1) < 0.12)


def refit(contestant: str, grows: bool = False) -> dict:
    model, data = load("kidiq")
    sample = partial(samplers.prepare(contestant), **SETTINGS[contestant])
    sample(model, data, 0)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    seconds, cpu_seconds, memory, right = [], [], [], True
    count, size = GROWING if grows else REFITS[contestant], len(data["mom_iq"])
    for seed in range(1, 1 + count):
        rows = np.random.default_rng(seed).integers(size, size=size + grows * seed)
        resampled = {name: column[rows] for name, column in data.items()}
        with timed() as times:
            draws = sample(model, resampled, seed)
            if contestant != "bayesuq":
                samplers.smallest_ess(draws, diagnose=True)
        seconds.append(times["seconds"])
        cpu_seconds.append(times["cpu_seconds"])
        right &= _is_right(draws, resampled)
        if seed == 1 or seed % 20 == 0 or seed == count:
            gc.collect()
            memory.append(psutil.Process().memory_info().rss / 1e6)
    return {
        "refits": len(seconds),
        "seconds": np.median(seconds),
        "cpu_seconds": np.median(cpu_seconds),
        "compilations": sum("backend_compile" in name for name in events),
        "first_mb": memory[0],
        "middle_mb": memory[len(memory) // 2] if len(memory) > 2 else None,
        "last_mb": memory[-1],
        "right": right,
    }


def run() -> Iterator[dict]:
    for contestant in REFITS:
        yield {"contestant": contestant, **measure(refit, contestant)}
    yield {"contestant": "bayesuq, one more row each time", **measure(refit, "bayesuq", True)}


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    table = table.set_index("contestant")
    seconds = table["cpu_seconds"].where(table["right"].eq(True))
    shown = table.drop(columns=["status", "peak_mb"])
    yield shown.assign(**{"times bayesuq's": seconds / seconds["bayesuq"]})
