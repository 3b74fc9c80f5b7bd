"""A posterior in ArviZ's layout."""

import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from bayesuq._analysis.analysis import rows_of
from bayesuq._conditioning.prior import exact_prior_positions
from bayesuq._errors import InferenceWarning, UnsupportedModelError
from bayesuq._model.arguments import is_numbers
from bayesuq._model.bound import BoundModel
from bayesuq._posterior.dimensions import Dimensions
from bayesuq._posterior.draws import MAX_VALUES, constrained_draws, log_priors
from bayesuq._posterior.observations import (
    Observation,
    log_likelihoods,
    observations,
    reads_own_target,
)
from bayesuq._posterior.record import FitState
from bayesuq._posterior.replicates import replicates
from bayesuq._seeds import derive_key

_STORED = ("posterior", "sample_stats", "observed_data", "log_likelihood")
_SAMPLE_DIMS = ("chain", "draw")
# Simulated groups that no other is paired with are thinned to about this many numbers each.
_MAX_SIMULATED = 25_000_000
_NUM_PRIOR_DRAWS = 1000
_UNNAMED = Dimensions()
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


def as_dataset(
    arrays: Mapping[str, np.ndarray],
    num_chains: int | None = None,
    dimensions: Dimensions = _UNNAMED,
) -> xarray.Dataset:
    """Arrays as variables, each with its own dimensions; given `num_chains`, by chain and draw."""
    variables, coords, safe = {}, {}, variable_names(arrays)
    leading = () if num_chains is None else _SAMPLE_DIMS
    for name, array in arrays.items():
        if num_chains is not None:
            array = array.reshape(num_chains, len(array) // num_chains, *array.shape[1:])
        dims = list(leading)
        for axis in range(np.ndim(array) - len(leading)):
            dim = (dimensions.plate(name, axis) or "").replace("/", ".")
            if not dim or dim in (*_SAMPLE_DIMS, *dims, *safe.values()):
                dim = f"{safe[name]}_dim_{axis}"
            dims.append(dim)
            if labels := dimensions.labels_of(name, axis):
                coords[dim] = labels
        variables[safe[name]] = (dims, array)
    return xarray.Dataset(variables, coords)


def to_arviz(state: FitState) -> xarray.DataTree:
    """Every group that ArviZ knows, as far as the model can give it."""
    if (stored := state.stored) is not None:
        groups = {name: stored[name].to_dataset() for name in _STORED if name in stored}
        return xarray.DataTree.from_dict(groups).copy(deep=True)
    groups, bound = _fitted_groups(state, MAX_VALUES)
    if bound is not None:
        found = observations(bound, state.draws.positions)
        groups |= _predictive_groups(state, bound, found, whole="log_likelihood" in groups)
        groups["log_prior"] = _by_draw(state, log_priors(bound, state.draws.positions))
        groups["constant_data"] = _constants(bound, found, state.dimensions)
    return _tree(state, groups)


def saved_groups(state: FitState, max_log_likelihoods: int) -> xarray.DataTree:
    """The few groups that a file holds."""
    return _tree(state, _fitted_groups(state, max_log_likelihoods)[0])


def _fitted_groups(
    state: FitState, max_log_likelihoods: int
) -> tuple[dict[str, xarray.Dataset], BoundModel | None]:
    groups = {
        "posterior": _by_draw(state, state.values),
        "sample_stats": as_dataset(state.draws.sample_stats, _num_chains(state)),
    }
    if (bound := state.unchanged_model()) is None:
        warnings.warn(_CHANGED, InferenceWarning, 4)
        return groups, None
    found = observations(bound, state.draws.positions)
    stand_ins = set(bound.source.placeholders)
    found = {
        n: o for n, o in found.items() if not bound.structure.observed_arguments([n]) & stand_ins
    }
    observed = {name: each.value for name, each in found.items()}
    groups["observed_data"] = _by_row(observed, found, None, state.dimensions)
    size = len(state.draws.positions) * sum(each.counted.size for each in found.values())
    if 0 < size <= max_log_likelihoods:
        scores = log_likelihoods(bound, state.draws)
        groups["log_likelihood"] = _by_row(scores, found, _num_chains(state), state.dimensions)
    return groups, bound


def _predictive_groups(
    state: FitState, bound: BoundModel, found: Mapping[str, Observation], *, whole: bool
) -> dict[str, xarray.Dataset]:
    """`whole` keeps a replicate for every draw, which ArviZ pairs with its log likelihoods."""
    num_chains, dimensions = _num_chains(state), state.dimensions
    size = sum(math.prod(site.shape) for site in bound.structure.sites.values())
    most = max(1, _MAX_SIMULATED // size)
    indices = np.arange(len(state.draws.positions)).reshape(num_chains, -1)
    indices = indices[:, :: 1 if whole else math.ceil(indices.size / most)]
    key = derive_key(state.seed, "replicates")
    drawn = replicates(bound, state.draws.points(indices.ravel()), key)
    predictive = _by_row(drawn, found, num_chains, dimensions)
    groups = {"posterior_predictive": predictive.assign_coords(draw=indices[0])}
    with suppress(UnsupportedModelError):  # An improper prior has no draws.
        count = min(_NUM_PRIOR_DRAWS, most)
        positions = exact_prior_positions(bound, derive_key(state.seed, "prior draws"), count)
        values = constrained_draws(bound, positions)[0]
        groups["prior"] = as_dataset(
            {n: values[n] for n in state.values if n in values}, 1, dimensions
        )
        drawn = replicates(bound, positions, derive_key(state.seed, "prior replicates"))
        # What is drawn given the real past is not the prior's doing alone.
        drawn = {name: v for name, v in drawn.items() if not reads_own_target(bound, name)}
        groups["prior_predictive"] = _by_row(drawn, found, 1, dimensions)
    return groups


def _constants(
    bound: BoundModel, found: Mapping[str, Observation], dimensions: Dimensions
) -> xarray.Dataset:
    """The arguments that are not observed, with per-row ones along the target's dimension."""
    observed = bound.structure.observed_arguments(found)
    arrays = {
        name: np.array(value)
        for name, value in bound.source.values.items()
        if name not in observed and (is_numbers(value) or isinstance(value, int | float))
    }
    # ArviZ looks here, under the site's name, for which of its values are not censored.
    censored = {name: each.exact.astype(int) for name, each in found.items() if each.is_censored}
    plates = {name: dimensions.plates[name] for name in censored}
    labels = dict(dimensions.labels)
    if bound.structure.row_sites and (rows := rows_of(bound)).kind == "independent":
        site = bound.structure.target or bound.structure.row_sites[0]
        dim = dimensions.plate(site, 0) or f"{site}_dim_0"
        plates |= {name: [dim] for name in rows.arguments.arrays if name not in censored}
    return as_dataset(arrays | censored, None, Dimensions(plates, labels))


def _num_chains(state: FitState) -> int:
    """ArviZ would take an R-hat of independent or resampled draws for a sign of being right."""
    return state.draws.num_chains if state.draws.markov else 1


def _by_draw(state: FitState, arrays: Mapping[str, np.ndarray]) -> xarray.Dataset:
    return as_dataset(arrays, _num_chains(state), state.dimensions)


def _by_row(
    arrays: Mapping[str, np.ndarray],
    found: Mapping[str, Observation],
    num_chains: int | None,
    dimensions: Dimensions,
) -> xarray.Dataset:
    """Without masked rows, whose log likelihood of zero would pass for a perfect prediction.

    The other rows keep their numbers.
    """
    arrays = {name: arrays[name] for name in found if name in arrays}
    plates, labels = dict(dimensions.plates), dict(dimensions.labels)
    for name, array in arrays.items():
        if (rows := found[name].rows) is None:
            continue
        arrays[name] = array.take(rows, 0 if num_chains is None else 1)
        plate, known = dimensions.plate(name, 0), dimensions.labels_of(name, 0)
        if plate is None or any(
            plate in dimensions.plates[other] for other in found.keys() - {name}
        ):
            plate = f"{name}_dim_0"
        plates[name] = [plate, *plates[name][1:]]
        labels[plate] = [known[row] if known else row for row in rows]
    return as_dataset(arrays, num_chains, replace(dimensions, plates=plates, labels=labels))


def _tree(state: FitState, groups: Mapping[str, xarray.Dataset]) -> xarray.DataTree:
    def finished(dataset: xarray.Dataset) -> Any:
        bare = {dim: size for dim, size in dataset.sizes.items() if dim not in dataset.coords}
        return dataset.assign_coords({d: np.arange(size) for d, size in bare.items()}).assign_attrs(
            inference_library="bayesuq", method=state.method, verdict=state.diagnostics.verdict
        )

    return xarray.DataTree.from_dict(
        {name: finished(dataset) for name, dataset in groups.items() if dataset.data_vars}
    )
