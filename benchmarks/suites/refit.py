"""NUTS again on new data of the same shape: its time beside NumPyro's, and memory over 200 fits."""

import gc
from collections.abc import Callable, Iterator

import jax
import numpy as np
import numpyro
import pandas as pd
import psutil
from numpyro.infer import MCMC, NUTS
from scipy.stats import linregress

from benchmarks import samplers
from benchmarks.harness import measure, timed
from benchmarks.posteriors import load

REFITS = {"bayesuq": 200, "numpyro_jitted": 40, "numpyro": 3, "numpyro_tuned": 3}


def _is_right(draws: dict, data: dict) -> bool:
    """The prior is flat, so the slope's posterior is that of least squares."""
    exact, slopes = linregress(data["mom_iq"], data["kid_score"]), draws["beta"][..., 1]
    is_centred = abs(slopes.mean() - exact.slope) < 0.15 * exact.stderr
    return bool(is_centred and abs(slopes.std() / exact.stderr - 1) < 0.12)


def jitted(model) -> Callable:
    """NumPyro at its best: `MCMC.run` compiled once, with a CPU device for each chain.

    It has a dense mass matrix and bayesuq's short warm-up, and then pays for R-hat and ESS.
    """
    numpyro.enable_x64()
    numpyro.set_host_device_count(samplers.CHAINS)

    def chain(key, data):
        kernel = NUTS(model, dense_mass=True)
        mcmc = MCMC(kernel, num_warmup=500, num_samples=samplers.DRAWS, progress_bar=False)
        mcmc.run(key, **data)
        return mcmc.get_samples()

    chains = jax.pmap(chain, in_axes=(0, None))

    def sample(model, data, seed):
        keys = jax.random.split(jax.random.key(seed), samplers.CHAINS)
        draws = jax.device_get(chains(keys, data))
        samplers.smallest_ess(draws, diagnose=True)
        return draws

    return sample


def refit(contestant: str) -> dict:
    model, data = load("kidiq")
    sample = jitted(model) if contestant == "numpyro_jitted" else samplers.prepare(contestant)
    if contestant in ("numpyro", "numpyro_tuned"):
        # NumPyro gets to keep its sampler, and when tuned, to treat the data as arguments.
        is_tuned = contestant == "numpyro_tuned"
        mcmc = (
            samplers.tuned_mcmc(model, jit_model_args=True)
            if is_tuned
            else samplers.default_mcmc(model)
        )

        def sample(model, data, seed):
            return samplers.run_numpyro(mcmc, data, seed)

    sample(model, data, 0)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    seconds, cpu_seconds, memory, right = [], [], [], True
    for seed in range(1, 1 + REFITS[contestant]):
        rows = np.random.default_rng(seed).integers(len(data["mom_iq"]), size=len(data["mom_iq"]))
        resampled = {name: column[rows] for name, column in data.items()}
        with timed() as times:
            draws = sample(model, resampled, seed)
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
    seconds = table["seconds"].where(table["right"].eq(True))
    shown = table.drop(columns=["status", "peak_mb"])
    yield shown.assign(**{"times bayesuq's": seconds / seconds["bayesuq"]})
