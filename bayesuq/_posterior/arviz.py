"""A posterior in ArviZ's layout."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np
import xarray

from bayesuq._errors import InferenceWarning
from bayesuq._posterior.draws import MAX_VALUES
from bayesuq._posterior.observations import Observation, log_likelihoods, observations
from bayesuq._posterior.record import FitState

_GROUPS = ("posterior", "sample_stats", "observed_data", "log_likelihood")
_SAMPLE_DIMS = ("chain", "draw")
_CHANGED = (
    "The model has changed since the fit, so what would be computed from it, such as log "
    "likelihoods, is left out. The draws are whole. Restore the model to get the rest, or to load "
    "a saved file with it."
)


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
    # ArviZ would take an R-hat of independent or resampled draws for a sign that they are right.
    num_chains = state.draws.num_chains if state.draws.markov else 1
    groups = {
        "posterior": as_dataset(state.values, num_chains),
        "sample_stats": as_dataset(state.draws.sample_stats, num_chains),
    }
    if (bound := state.unchanged_model()) is None:
        warnings.warn(_CHANGED, InferenceWarning, 4)
    else:
        found = observations(bound, state.draws.positions[0])
        size = len(state.draws.positions) * sum(each.counted.size for each in found.values())
        scores = log_likelihoods(bound, state.draws) if 0 < size <= max_log_likelihoods else {}
        observed = {name: each.value for name, each in found.items()}
        groups["observed_data"] = _counted(as_dataset(observed), found)
        groups["log_likelihood"] = _counted(as_dataset(scores, num_chains), found)
    attributes = {"inference_library": "bayesuq", "method": state.method}
    return xarray.DataTree.from_dict(
        {
            name: _numbered(dataset).assign_attrs(attributes)
            for name, dataset in groups.items()
            if dataset.data_vars
        }
    )


def _numbered(dataset: xarray.Dataset) -> xarray.Dataset:
    missing = {dim: size for dim, size in dataset.sizes.items() if dim not in dataset.coords}
    return dataset.assign_coords({dim: np.arange(size) for dim, size in missing.items()})


def _counted(dataset: xarray.Dataset, found: Mapping[str, Observation]) -> xarray.Dataset:
    """Without masked rows, whose log likelihood of zero would pass for a perfect prediction."""
    safe = variable_names(found)
    rows = {f"{safe[n]}_dim_0": each.rows for n, each in found.items() if each.rows is not None}
    return _numbered(dataset).isel(rows, missing_dims="ignore")
