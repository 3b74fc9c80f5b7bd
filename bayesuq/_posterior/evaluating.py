"""Functions of the model evaluated at every draw."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._problem.batches import Batch
from bayesuq._problem.compiling import Program
from bayesuq._problem.linearising import free_parameters
from bayesuq._problem.parallel import thread_map
from bayesuq._problem.problem import Problem
from bayesuq._problem.rows import per_row
from bayesuq._problem.sites import Site

# Arrays with an entry per draw and row outgrow memory long before the fit does.
MAX_VALUES = 100_000_000
_WORK_PER_BLOCK = 20_000_000


def _mapped(
    problem: Problem, positions: Any, data: Batch, *, function: Callable[..., Any], **static: Any
) -> Any:
    return jax.lax.map(lambda position: function(problem, position, data, **static), positions)


def block_program(
    problem: Problem, function: Callable[..., Any], anchored: bool = False, **static: Any
) -> Program:
    """The program behind `at_draws`. Only the problem decides its shape, so methods share it."""
    block = np.zeros((_block_size(problem), problem.size), problem.dtype)
    example = (block, block) if anchored else block
    return problem.compile(_mapped, example, problem.data, function=function, **static)


def _block_size(problem: Problem) -> int:
    work = problem.size + sum(array.size for array in problem._arguments.arrays.values())
    return int(np.clip(_WORK_PER_BLOCK // work, 1, 250))


def at_draws(
    problem: Problem,
    function: Callable[..., Any],
    positions: np.ndarray,
    anchors: tuple[np.ndarray, np.ndarray] | None = None,
    **static: Any,
) -> Any:
    """`function(problem, position, data, **static)` at (draws, size) positions, stacked.

    Given `anchors` and each draw's index into them, `position` is a draw paired with its anchor.
    """
    program = block_program(problem, function, anchors is not None, **static)
    size = _block_size(problem)

    def evaluate(start: int) -> Any:
        indices = np.minimum(np.arange(start, start + size), len(positions) - 1)
        block: Any = positions[indices].astype(problem.dtype)
        if anchors is not None:
            block = block, anchors[0][anchors[1][indices]].astype(problem.dtype)
        return program.numpy(block, problem.data)

    parts = thread_map(evaluate, range(0, len(positions), size))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[: len(positions)], *parts)


def site_values(
    problem: Problem, position: Any, data: Batch, *, sites: tuple[str, ...]
) -> list[Any]:
    values = problem.constrain(position, data)
    return [values[name] for name in sites]


def kept_sites(problem: Problem, num_draws: int) -> tuple[str, ...]:
    """The latent sites, and the deterministic ones that are small enough to keep."""
    return tuple(
        name
        for name, site in problem._structure.sites.items()
        if site.role == "latent"
        or (site.role == "deterministic" and num_draws * math.prod(site.shape) <= MAX_VALUES)
    )


def constrained_draws(
    problem: Problem, positions: np.ndarray
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Latent and deterministic sites, (draws, ...), and those that are too large to keep."""
    kept = kept_sites(problem, len(positions))
    values = at_draws(problem, site_values, positions, sites=kept)
    omitted = [name for name in kept_sites(problem, 0) if name not in kept]
    return dict(zip(kept, values, strict=True)), omitted


def _linearised_sites(problem: Problem, position: Any, anchor: Any, data: Batch) -> dict[str, Site]:
    """The sites at a position, with the rows' distributions linearised as predictions are."""

    def parameters(point: Any) -> list[Any]:
        sites = problem._sites(point, data)
        return [free_parameters(sites[name].distribution)[0] for name in problem._row_sites]

    free, change = jax.jvp(parameters, (anchor,), (position - anchor,))
    sites, at_anchor = problem._sites(position, data), problem._sites(anchor, data)
    for name, moved in zip(problem._row_sites, jax.tree.map(jnp.add, free, change), strict=True):
        rebuild = free_parameters(at_anchor[name].distribution)[1]
        sites[name] = replace(sites[name], distribution=rebuild(moved))
    return sites


def _log_likelihoods(problem: Problem, position: Any, data: Batch) -> dict[str, Any]:
    if isinstance(position, tuple):
        sites = _linearised_sites(problem, *position, Batch(data.arguments))
    else:
        sites = problem._sites(position, Batch(data.arguments))
    return {
        name: per_row(site.log_prob, len(site.value))
        if name in problem._row_sites
        else site.log_prob
        for name, site in sites.items()
        if site.role == "observed"
    }


def _observations(problem: Problem, position: Any, data: Batch) -> dict[str, Any]:
    return {
        name: (site.value, jnp.broadcast_to(site.mask, site.log_prob.shape))
        for name, site in problem._sites(position, data).items()
        if site.role == "observed"
    }


def pointwise(
    problem: Problem,
    positions: np.ndarray,
    anchors: tuple[np.ndarray, np.ndarray] | None,
    max_values: int,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each observed site's value, and its unweighted log likelihoods, (draws, ...), if few enough.

    Masked rows are left out of both: a log likelihood of zero would pass for a perfect prediction.
    """
    inputs = (positions[0].astype(problem.dtype), problem.data)
    found = problem.compile(_observations, *inputs, quick=True).numpy(*inputs)
    observed = {name: value for name, (value, _) in found.items()}
    num_values = len(positions) * sum(mask.size for _, mask in found.values())
    fits = 0 < num_values <= max_values
    scores = at_draws(problem, _log_likelihoods, positions, anchors) if fits else {}
    for name in problem._row_sites:
        value, mask = found[name]
        counted = mask.reshape(len(value), -1).any(axis=1)
        if not counted.all():
            observed[name] = value[counted]
            if scores:
                scores[name] = scores[name][:, counted]
    return observed, scores
