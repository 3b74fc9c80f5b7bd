"""The values of a window's sites on the rows asked for, and which of them the data decide."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.trials import trial, unchanged
from bayesuq._errors import UnsupportedModelError
from bayesuq._estimates.expectation import linearised
from bayesuq._families.wrappers import parts_of
from bayesuq._jaxpr.graph import trace
from bayesuq._jaxpr.origins import NETWORK, Dataflow, Origin, names
from bayesuq._model.arguments import select
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._posterior.record import FitState
from bayesuq._posterior.replicates import replicable_sites, stepwise
from bayesuq._predictive import properties
from bayesuq._queries.matching import match_inputs, match_training, target_arguments
from bayesuq._queries.paths import Feedback
from bayesuq._queries.simulated import SimulatedInputs
from bayesuq._queries.window import ANY_KEY, Window
from bayesuq._runtime.programs import tracing

# For each site, the indices of the rows asked for, by axis.
Places = Mapping[str, Mapping[int, Any]]


def values_at(
    bound: BoundModel, window: Window, places: Places, position: Any, anchor: Any, *keys: Any
) -> dict[str, Any]:
    """One draw of each site in `places`."""
    conditional, found = window.conditional, {}
    runs_sites = hasattr(conditional, "sites")

    def run(at: Any) -> dict[str, Site]:
        if runs_sites:
            return conditional.sites(window, bound, at, *keys)
        return window.sites(bound, at, *keys)

    sites, written = run(position), _written(window)
    for name, rows in places.items():
        value = sites[name].value
        if conditional is not None and not runs_sites and name == window.target:
            found[name] = window.site(bound, position, *keys).value
            continue
        if sites[name].role == "observed" and name not in written:

            def outcome(at: Any, name: str = name) -> Any:
                return stepwise((sites if anchor is None else run(at))[name]).outcome[0]

            key = jax.random.fold_in(keys[1], zlib.crc32(name.encode()))
            value = _sample(name, linearised(outcome, position, anchor), key)
        for axis, indices in rows.items():
            value = jnp.take(value, indices, axis)
        found[name] = jnp.asarray(value)
    return found


def _written(window: Window) -> Mapping[str, Feedback]:
    """The observed sites whose values are drawn, or fixed, on the way."""
    if isinstance(window.conditional, SimulatedInputs):
        return window.conditional.ways_back
    return {window.target: window.conditional} if isinstance(window.conditional, Feedback) else {}


def _sample(name: str, distribution: Any, key: Any) -> Any:
    if any(properties.inherits_wrongly(part, "sample") for part in parts_of(distribution)):
        raise UnsupportedModelError(
            f"The distribution of {name!r} has its own log_prob but its parent's sampler. Give it "
            f"a sample method, or leave {name!r} out of sites=."
        )
    try:
        return properties.draw(distribution, key)
    except NotImplementedError:
        return distribution.sample(key)


def _shapes(bound: BoundModel, window: Window) -> dict[str, tuple[int, ...]]:
    def values(window: Window) -> dict[str, Any]:
        sites = window.sites(bound, jnp.zeros(bound.size))
        return {name: jnp.asarray(site.value) for name, site in sites.items()}

    plain = replace(window, statistics_from=None, latents=replace(window.latents, fixed={}))
    with tracing(bound.dtype):
        return {name: each.shape for name, each in jax.eval_shape(values, plain).items()}


def row_places(bound: BoundModel, window: Window) -> Places:
    """A window may also hold training rows or padding. An axis of rows shrinks with them."""
    rows = rows_of(bound)
    if rows.is_rearranged:
        raise UnsupportedModelError(
            f"Cannot simulate new rows, since the model rearranges those of {rows.target!r}. Use "
            "predict for it, or observe the rows on the first axis."
        )
    total = len(window.arguments.values[rows.arguments.arrays[0]])
    shorter = replace(window, arguments=rows.arguments.take(window.arguments, np.arange(total - 1)))
    long, short = _shapes(bound, window), _shapes(bound, shorter)
    length = long[window.target][0]
    if np.array_equal(window.wanted, np.arange(length)):
        return {}
    # A site with more entries than the target, or fewer, has the odd ones at its start.
    return {
        name: {
            axis: window.wanted + size - length
            for axis, size in enumerate(shape)
            if size == short[name][axis] + 1
        }
        for name, shape in long.items()
    }


def undecided(
    state: FitState,
    bound: BoundModel,
    window: Window,
    data: Any,
    wanted: list[str],
    places: Places,
    is_fitted: bool,
) -> dict[str, str]:
    """For each site that cannot be simulated: why, and the remedy."""
    facts, reasons = bound.structure.sites, {}
    for name in wanted:
        if facts[name].role == "observed" and name not in bound.derived(replicable_sites):
            reasons[name] = (
                "it has no sampler, or a factor may reshape it. Write it as one distribution that "
                "can be sampled"
            )
        elif state.draws.anchors is not None and NETWORK in facts[name].value_from:
            reasons[name] = "the network is linearised only in the likelihood. Use predict"
    if is_fitted:
        return reasons
    rows, shapes = rows_of(bound), _shapes(bound, window)
    left = {name: places.get(name, {}) for name in wanted if name not in reasons}
    arrays, given = set(rows.arguments.arrays), select(bound.source.function, data)[0]
    absent = {name for name in arrays if given.get(name) is None and data is not None}
    absent |= target_arguments(bound)
    absent -= {*rows.arguments.numberings, *(way.argument for way in _written(window).values())}
    if window.latents.groups:  # The query has tried that any group will do.
        absent -= bound.structure.dataflow.index_arguments - target_arguments(bound)
    improper = {
        name
        for name in bound.structure.unsampleable - window.latents.fixed.keys()
        if name in window.latents.afresh or shapes[name] != facts[name].shape
    }
    for name, read in _arguments_read(bound, window, left).items():
        latents = bound.structure.latents_read(name) | {name}
        if name == window.target:
            continue
        if lacking := sorted(read & absent):
            reasons[name] = f"it reads {lacking[0]!r}, which is the target or is not in the data"
        elif latents & improper:
            reasons[name] = f"the prior of {min(latents & improper)!r} cannot be sampled"
        elif places and not left[name] and facts[name].role == "deterministic":
            is_held = window.statistics_from is not None and rows.kind == "independent"
            if not is_held and (read & arrays or latents & dict(rows.latents).keys()):
                reasons[name] = "it summarises the rows. Simulate its terms, and summarise those"
    others = tuple(name for name in left if name not in reasons and name != window.target)
    if others and not arrays <= bound.arguments.arrays.keys():
        reasons |= _reading_stand_ins(bound, window, data, others)
    return reasons


def _arguments_read(bound: BoundModel, window: Window, places: Places) -> dict[str, frozenset[str]]:
    """What each value is computed from, other than through the training rows' statistics."""
    order = sorted(window.arguments.arrays)

    def values(arrays: list[Any]) -> list[Any]:
        arguments = window.arguments.updated(dict(zip(order, arrays, strict=True)))
        position = jnp.zeros(bound.size)
        found = values_at(
            bound, replace(window, arguments=arguments), places, position, None, ANY_KEY, ANY_KEY
        )
        return [found[name] for name in places]

    with tracing(bound.dtype):
        graph = trace(values, [window.arguments.arrays[name] for name in order])[0]
    found = Dataflow().through(graph, [frozenset({Origin("argument", name)}) for name in order])
    return {name: names(each, "argument") for name, each in zip(places, found, strict=True)}


def _reading_stand_ins(
    bound: BoundModel, window: Window, data: Any, sites: tuple[str, ...]
) -> dict[str, str]:
    """No trace shows what NumPy reads, so the rows that stand in for the target are changed."""
    size = rows_of(bound).size
    matched = (
        match_training(bound) if data is None else match_inputs(bound, data, len(window.wanted))
    )
    other = replace(
        window, arguments=matched.with_other_stand_ins(window.arguments, slice(size, None))
    )
    old, new = (trial(bound, _parameters, each, sites=sites) for each in (window, other))
    reason = "it reads the target, or a column that is not in the data"
    return {name: reason for name in sites if not unchanged(bound, old[name], new[name])}


def _parameters(bound: BoundModel, position: Any, window: Window, *, sites: tuple[str, ...]) -> Any:
    found = window.sites(bound, position)
    return {n: jax.tree.leaves(found[n].distribution or found[n].value) for n in sites}
