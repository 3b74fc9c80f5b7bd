"""CmdStan through CmdStanPy, and the interpreter stanli, on the programs in `stan/`.

Install it with `micromamba create -p DIR -c conda-forge cmdstan`, and activate that environment or
set `CMDSTAN` to `DIR/bin/cmdstan`. Programs are compiled once, into the user's cache folder.
"""

import logging
import resource
import shutil
import time
from pathlib import Path

import numpy as np
from platformdirs import user_cache_dir

from benchmarks.harness import timed

PROGRAMS = Path(__file__).parent / "stan"
_INDICES = ("county", "groups", "item", "person", "subject")


def compiled(name: str):
    from cmdstanpy import CmdStanModel

    logging.getLogger("cmdstanpy").disabled = True
    folder = Path(user_cache_dir("bayesuq")) / "stan"
    source, copy = PROGRAMS / f"{name}.stan", folder / f"{name}.stan"
    copy.parent.mkdir(parents=True, exist_ok=True)
    if not copy.exists() or copy.read_bytes() != source.read_bytes():
        shutil.copy(source, copy)
    return CmdStanModel(
        stan_file=copy,
        stanc_options={"O1": True, "include-paths": [str(PROGRAMS)]},
        cpp_options={"STAN_NO_RANGE_CHECKS": True},
    )


def _for_stan(data: dict) -> dict:
    data = {key: np.add(value, key in _INDICES) for key, value in data.items()}
    if "floor" in data:  # The name of a function in Stan.
        data["floor_measure"] = data.pop("floor")
    return data | {"N": max(len(value) for value in data.values() if np.ndim(value))}


def sample(name: str, data: dict, seed: int, **options) -> tuple[dict[str, np.ndarray], dict]:
    """{variable: (chains, draws, ...)}, and what Stan's own processes cost and reported."""
    program = compiled(name)
    wall, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    result = program.sample(_for_stan(data), seed=seed, show_progress=False, **options)
    seconds, after = time.perf_counter() - wall, resource.getrusage(resource.RUSAGE_CHILDREN)
    draws = {
        site: values.reshape(result.chains, -1, *values.shape[1:])
        for site, values in result.stan_variables().items()
        if not site.startswith("raw")
    }
    return draws, {
        "seconds": seconds,
        "cpu_seconds": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "divergences": int(result.divergences.sum()),
    }


def interpret(name: str, data: dict, seed: int, **options) -> tuple[dict[str, np.ndarray], dict]:
    """The same from stanli, which has nothing to compile beforehand."""
    import stanli

    with timed() as times:
        source = {"stan_file": str(PROGRAMS / f"{name}.stan"), "include_paths": [str(PROGRAMS)]}
        model = stanli.Model(**source, data=_for_stan(data), fast_math=True)
        result = model.sample(seed=seed, refresh=0, **options)
    sites = [site for site in result.variables if not site.startswith("raw")]
    return {site: result.draws(site) for site in sites}, times
