"""NUTS again on new data of the same shape: its time beside NumPyro's, and memory over 200 fits."""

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
SETTINGS = {"bayesuq": {}, "numpyro": {"dense_mass": True, "regularize_mass_matrix": False}}


def _is_right(draws: dict, data: dict) -> bool:
    """The prior is flat, so the slope's posterior is that of least squares."""
    exact, slopes = linregress(data["mom_iq"], data["kid_score"]), draws["beta"][..., 1]
    is_centred = abs(slopes.mean() - exact.slope) < 0.15 * exact.stderr
    return bool(is_centred and abs(slopes.std() / exact.stderr - 1) < 0.12)


def refit(contestant: str) -> dict:
    model, data = load("kidiq")
    sample = partial(samplers.prepare(contestant), **SETTINGS[contestant])
    sample(model, data, 0)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    seconds, cpu_seconds, memory, right = [], [], [], True
    for seed in range(1, 1 + REFITS[contestant]):
        rows = np.random.default_rng(seed).integers(len(data["mom_iq"]), size=len(data["mom_iq"]))
        resampled = {name: column[rows] for name, column in data.items()}
        with timed() as times:
            draws = sample(model, resampled, seed)
            if contestant != "bayesuq":
                samplers.smallest_ess(draws, diagnose=True)
        seconds.append(times["seconds"])
        cpu_seconds.append(times["cpu_seconds"])
        right &= _is_right(draws, resampled)
        if seed == 1 or seed % 20 == 0 or seed == REFITS[contestant]:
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


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    table = table.set_index("contestant")
    seconds = table["cpu_seconds"].where(table["right"].eq(True))
    shown = table.drop(columns=["status", "peak_mb"])
    yield shown.assign(**{"times bayesuq's": seconds / seconds["bayesuq"]})
