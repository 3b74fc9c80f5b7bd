"""Rows that are reweighted, taken in minibatches or augmented, where the model allows it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.few_rows import few_rows, rows_at_once
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.rows import Rows
from bayesuq._analysis.subsets import coupling_in_subsets
from bayesuq._errors import DataError
from bayesuq._jaxpr.origins import Origin
from bayesuq._model.bound import BoundModel, layer_names
from bayesuq._model.source import Batch
from bayesuq._model.targets import why_no_rows


def row_coupling(bound: BoundModel) -> Finding | None:
    """Why single rows cannot be weighted or left out, by the traces or by a trial; or `None`."""
    return bound.astype("float64").derived(_row_coupling)


def _row_coupling(bound: BoundModel) -> Finding | None:
    rows = rows_of(bound)
    if not bound.num_rows:
        claim, remedy = why_no_rows(bound.structure)
        return Finding("rows", claim, remedy=remedy)
    if not rows.weighable:
        return rows.finding
    few = few_rows(bound)
    arguments = bound.arguments if few is bound else jax.device_get(few.data.arguments)
    return coupling_in_subsets(bound, rows, arguments)


def independent_rows(bound: BoundModel, opening: str = "Cannot score single rows, since") -> Rows:
    """The model's rows, or a refusal that starts with `opening` if they are coupled."""
    if coupling := row_coupling(bound):
        if bound.source.mode is None and (layers := layer_names(bound, "normalisation")):
            coupling = Finding(
                "rows",
                f"{layers} normalises each row by the others in its batch",
                remedy="Train with map, deep_ensemble or swag, or wrap the trained module in "
                "bq.Network",
            )
        raise coupling.refusal(opening)
    return rows_of(bound)


def require_rows(bound: BoundModel, purpose: str) -> None:
    """Refuse `purpose` unless rows can be given weights."""
    rows = independent_rows(bound, f"{purpose} needs independent rows, but")
    if rows.latents:
        claim = f"rows that each have a latent of their own ({rows.latents[0][0]!r})"
        remedy = "Integrate it out, or use a method that keeps all rows"
        raise Finding("rows", claim, remedy=remedy).refusal(f"{purpose} cannot repeat or leave out")
    for name in factors_of_rows(bound) if bound.source.weighs_factors else ():
        if name not in rows.causes:
            claim = f"the factor {name!r} is computed from the rows, and has no term for each"
            remedy = "Give it one entry per row, without .sum(), so that it takes that row's weight"
            raise Finding("rows", claim, remedy=remedy).refusal(f"{purpose} cannot weigh rows:")
    if stray := set(bound.structure.row_factors) - rows.causes.keys():
        claim = f"the factor {min(stray)!r} is as long as the rows by chance"
        raise Finding("rows", claim, remedy="Pass its sum").refusal(f"{purpose} cannot weigh rows:")


def factors_of_rows(bound: BoundModel) -> list[str]:
    """The factors that are computed from the rows and from latents that the target reads."""
    structure, rows = bound.structure, rows_of(bound)
    shared = frozenset().union(*map(structure.ancestors, rows.targets))
    return [
        name
        for name, flow in rows.sites.items()
        if structure.sites[name].is_factor and (flow.origins or flow.axes)
        if (structure.latents_read(name) & shared or not shared)
        and Origin("field", name) not in rows.causes.get(name, ())
    ]


def weighing_only(bound: BoundModel, sites: tuple[str, ...], weights: np.ndarray) -> BoundModel:
    """The model with weights, (rows,), on the terms of these sites, whatever those read.

    A site inside `scan` takes weights as well as any, once it has run.
    """
    structure = bound.structure
    if set(sites) != set(structure.row_sites):
        structure = replace(structure, row_sites=sites, num_rows=len(weights))
    return replace(bound, structure=structure).with_data({}, weights.astype(float))


def require_minibatches(bound: BoundModel, purpose: str) -> None:
    """Refuse `purpose` unless the density can be estimated from some of the rows."""
    require_rows(bound, purpose)
    rows = rows_of(bound)
    if untraced := set(rows.arguments.arrays) - set(bound.arguments.arrays):
        claim = f"the model reads {min(untraced)!r} with NumPy or Python"
        remedy = "Use jax.numpy on it, and pass counts such as the number of groups"
    elif not rows.is_proved:
        claim = "a callback, or a step that joins them for a while, reads the rows and may mix them"
        remedy = "Call it under jax.vmap, one row at a time"
    elif not rows.rest_is_fixed:
        claim = "a prior or factor of the model is computed from the rows"
        remedy = "Pass such statistics in as arguments, or fit on all rows at once"
    else:
        return
    raise Finding("rows", claim, remedy=remedy).refusal(f"{purpose} needs minibatches, but")


def minibatch(bound: BoundModel, data: Batch, indices: jax.Array) -> Batch:
    """The rows at `indices`, weighted so that the log density stays unbiased."""
    weights = jnp.full(len(indices), (bound.num_rows or 0) / len(indices))
    if data.weights is not None:
        weights *= data.weights[indices]
    return Batch(rows_of(bound).arguments.take(data.arguments, indices), weights)


def _of_rows(bound: BoundModel, position: Any, indices: Any, shares: Any, data: Batch) -> Any:
    return bound.log_density(position, minibatch(bound, data, indices).reweighted(shares))


def whole_log_density(bound: BoundModel, position: np.ndarray) -> float:
    """The log density on all rows, a few at a time if they are too many for one pass."""
    if few_rows(bound) is bound:
        return bound.value_and_grad(position)[0]
    count, size = bound.num_rows or 0, rows_at_once(bound)
    blocks = np.arange(count + -count % size).reshape(-1, size)
    found = []
    for block in blocks:
        shares = (block < count) * blocks.size / count
        inputs = (
            position.astype(bound.dtype),
            block % count,
            shares.astype(bound.dtype),
            bound.data,
        )
        found.append(bound.compile(_of_rows, *inputs)(*inputs))
    return float(np.mean(found, dtype=float))


def augmented(
    bound: BoundModel, data: Batch, function: Callable[..., Any], key: jax.Array
) -> Batch:
    """Apply a user's `function(key, batch)` to the per-row arguments."""
    batch = {name: data.arguments.arrays[name] for name in rows_of(bound).arguments.arrays}
    changed = function(key, dict(batch))
    shapes = {name: array.shape for name, array in batch.items()}
    if not isinstance(changed, Mapping) or any(
        jnp.shape(array) != shapes.get(name) for name, array in changed.items()
    ):
        raise DataError(f"augment must return a dict of arrays shaped like its batch, {shapes}.")
    return replace(data, arguments=data.arguments.updated(changed))
