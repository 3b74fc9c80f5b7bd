"""A posterior in ArviZ's layout."""

from collections.abc import Iterable, Mapping

import numpy as np
import xarray

from bayesuq._posterior.draws import MAX_VALUES, pointwise
from bayesuq._posterior.record import FitState

_GROUPS = ("posterior", "sample_stats", "observed_data", "log_likelihood")
_SAMPLE_DIMS = ("chain", "draw")


def variable_names(names: Iterable[str]) -> dict[str, str]:
    """Distinct names that xarray and netCDF accept: a `/` would name a group."""
    taken, safe = set(_SAMPLE_DIMS), {}
    for name in sorted(names, key=lambda name: "/" in name):
        candidate = name.replace("/", ".")
        while candidate in taken:
            candidate += "_"
        taken.add(candidate)
        safe[name] = candidate
    return safe


def as_dataset(arrays: Mapping[str, np.ndarray], num_chains: int | None = None) -> xarray.Dataset:
    """Arrays as variables, each with its own dimensions; given `num_chains`, by chain and draw."""
    variables, safe = {}, variable_names(arrays)
    leading = () if num_chains is None else _SAMPLE_DIMS
    for name, array in arrays.items():
        if num_chains is not None:
            array = array.reshape(num_chains, len(array) // num_chains, *array.shape[1:])
        own = (f"{safe[name]}_dim_{axis}" for axis in range(np.ndim(array) - len(leading)))
        variables[safe[name]] = ((*leading, *own), array)
    return xarray.Dataset(variables)


def to_arviz(state: FitState, max_log_likelihoods: int = MAX_VALUES) -> xarray.DataTree:
    if (stored := state.stored) is not None:
        groups = {name: stored[name].to_dataset() for name in _GROUPS if name in stored}
        return xarray.DataTree.from_dict(groups).copy(deep=True)
    bound, num_chains = state.require_model(), state.draws.num_chains
    observed, scores = pointwise(bound, state.draws, max_log_likelihoods)
    datasets = (
        as_dataset(state.values, num_chains),
        as_dataset(state.draws.sample_stats, num_chains),
        as_dataset(observed),
        as_dataset(scores, num_chains),
    )
    attributes = {"inference_library": "bayesuq", "method": state.method}
    return xarray.DataTree.from_dict(
        {
            name: dataset.assign_coords(
                {dim: np.arange(size) for dim, size in dataset.sizes.items()}
            ).assign_attrs(attributes)
            for name, dataset in zip(_GROUPS, datasets, strict=True)
            if dataset.data_vars
        }
    )
