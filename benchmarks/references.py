"""Long CmdStan runs of the five hierarchies: the means and sds that every contestant is held to.

They are kept in the user's cache folder, since they take a quarter of an hour.
"""

import json
from pathlib import Path

import numpy as np
from platformdirs import user_cache_dir

from benchmarks import hierarchies, samplers, stan_sampler

# The draws in each of two chains.
_DRAWS = {"schools": 50_000, "radon": 10_000, "election": 8000, "irt": 12_000, "volatility": 3000}
_CELL_INPUTS = {"radon": ("county", "x"), "election": ("x", "groups")}


def long_stan_run(name: str) -> dict:
    """The `moments` of every site, and the run's smallest bulk `ess`."""
    path = Path(user_cache_dir("bayesuq")) / "references" / f"{name}.json"
    if not path.exists():
        program, data = name, hierarchies.load(name)[1] | {"centred": 0}
        if name in _CELL_INPUTS:
            program, data = f"references/{name}", _in_cells(data, _CELL_INPUTS[name])
        metric = "dense_e" if name == "election" else "diag_e"
        options = {"iter_sampling": _DRAWS[name], "adapt_delta": 0.9, "metric": metric}
        draws, costs = stan_sampler.sample(program, data, 1, chains=2, inits=0.5, **options)
        ess = samplers.smallest_ess(draws, diagnose=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            json.dumps(costs | {"ess": ess, "moments": samplers.moments(draws, (0, 1))})
        )
    return json.loads(path.read_text())


def _in_cells(data: dict, inputs: tuple[str, ...]) -> dict:
    table, y = np.column_stack([data[name] for name in inputs]), data["y"]
    _, first, cell = np.unique(table, axis=0, return_index=True, return_inverse=True)
    sums = {"count": 1 + 0 * y, "total": y, "squares": y**2}
    return {
        name: data[name][first] if name in inputs else data[name] for name in data.keys() - {"y"}
    } | {name: np.bincount(cell, each).astype(y.dtype) for name, each in sums.items()}
