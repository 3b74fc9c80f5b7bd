"""New points of a Gaussian process, conditioned on the training rows a block at a time."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from bayesuq._analysis.analysis import GAUSSIAN
from bayesuq._analysis.trials import of_rows, trial, unchanged
from bayesuq._analysis.validation import index_suspects, refuse_bad_indices
from bayesuq._conditioning.forward import Forward
from bayesuq._conditioning.gaussian import linear_map, noise_given
from bayesuq._families.linearisation import free_parameters
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._queries.checks import ancestors, scores, target_parameters
from bayesuq._queries.forecast import checked, continuation, following, is_causal, not_causal
from bayesuq._queries.joint_rows import GivenKnown, is_joint_target
from bayesuq._queries.matching import Matched, target_inputs
from bayesuq._queries.other_terms import refuse_row_factors
from bayesuq._queries.places import every_row
from bayesuq._queries.query import Query
from bayesuq._queries.window import Window

_CHECKED_BLOCK = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LatentProcess:
    """A latent process at new points. Its values there count as epistemic, as a new group's do.

    With a Cholesky factor the fitted latents keep their meaning, and the new ones follow them.
    With any other they do not, and all are drawn so as to give the training rows their fitted
    parameters.

    Attributes:
        block: Tells the blocks of new points apart, each of which draws its own latents.
        fitted: For another factor than Cholesky's, the window on all the training rows.
        known: Then, what `Window.wanted` is for those rows among the new ones too.
    """

    block: Any
    fitted: Window | None = None
    known: Any = None
    paths_at_once: ClassVar[None] = None

    def site(self, window: Window, bound: BoundModel, position: Any, *keys: Any) -> Site:
        return window.pick(self.sites(window, bound, position, *keys))

    def sites(
        self, window: Window, bound: BoundModel, position: Any, member_key: Any, _: Any
    ) -> dict[str, Site]:
        keys = member_key, jax.random.fold_in(member_key, self.block)
        if self.fitted is not None:
            wanted = _parameters(self.fitted, self.fitted.wanted, bound, position, None, None)
            noise = noise_given(
                lambda noise: _parameters(
                    _driven(window, noise), self.known, bound, position, *keys
                ),
                _noise(window, bound, position, jax.random.fold_in(keys[1], 1)),
                wanted,
            )
            window = _driven(window, noise)
        return window.sites(bound, position, *keys)


def _noise(window: Window, bound: BoundModel, position: Any, key: Any) -> dict[str, Any]:
    """Standard normal, for each Gaussian latent that grows with the rows."""
    names = [n for n, _ in window.latents.continued if bound.structure.sites[n].family in GAUSSIAN]
    zeros = _driven(window, dict.fromkeys(names)).sites(bound, position)
    flat, unflatten = ravel_pytree({name: zeros[name].value for name in names})
    return unflatten(jax.random.normal(key, flat.shape))


def _driven(window: Window, noise: dict[str, Any]) -> Window:
    others = tuple(each for each in window.latents.continued if each[0] not in noise)
    given = {name: value for name, value in noise.items() if value is not None}
    return replace(window, latents=Forward(tuple(noise), others, noise=given))


def _parameters(window: Window, rows: Any, bound: BoundModel, position: Any, *keys: Any) -> Any:
    """The unconstrained parameters of these rows' distributions, as one vector."""
    site = window.pick(window.sites(bound, position, *keys), rows)
    return ravel_pytree(free_parameters(site.outcome[0])[0])[0]


class Blocks(NamedTuple):
    """The model runs on the training rows and some of the new points."""

    matched: Matched
    fitted: Window | None

    def on(self, rows: np.ndarray) -> Window:
        matched, bound, total = self.matched, self.matched.bound, self.matched.size
        arguments = matched.rows.arguments
        # A repeated point would make the kernel singular, so other points fill the block.
        size = (
            min(total, len(rows)) if set(arguments.arrays) <= set(bound.arguments.arrays) else total
        )
        asked = np.unique(rows)
        others = np.setdiff1d(np.arange(min(total, 2 * size)), asked)[: size - len(asked)]
        points = np.union1d(asked, others)
        window = continuation(matched, arguments.take(matched.arguments, points))
        places = every_row(bound, window)
        conditional = (
            GivenKnown.of(bound, window, size, rows[0])
            if is_joint_target(bound)
            else LatentProcess(rows[0], self.fitted, places[:-size] if self.fitted else None)
        )
        wanted = places[-size:][np.searchsorted(points, rows)]
        return replace(window, wanted=wanted, conditional=conditional)


def process_query(matched: Matched) -> Query:
    bound, rows, total = matched.bound, matched.rows, matched.size
    refuse_row_factors(bound)
    if matched.hidden & target_inputs(bound):
        raise not_causal(matched, "its Gaussian process is computed from the values it observes")
    blocks, size = Blocks(matched, None), min(total, _CHECKED_BLOCK)
    window = replace(blocks.on(np.arange(size)), wanted=None, conditional=None)
    members = checked(matched, window)
    before = bound.arguments if members else matched.training
    if not is_causal(matched, window, before):
        fitted = Window(rows.targets, before, latents=window.latents)
        blocks = Blocks(matched, replace(fitted, wanted=every_row(bound, fitted)))
        if is_joint_target(bound) or not _is_consistent(bound, blocks.on(np.arange(size))):
            raise not_causal(matched, "the training rows change when rows are added")
    if matched.blank and not _ignores_stand_ins(matched, window):
        raise not_causal(matched, "a row reads outcomes through NumPy")
    for start in range(size, total if index_suspects(bound, matched.arguments) else 0, size):
        later = blocks.on(np.minimum(start + np.arange(size), total - 1))
        refuse_bad_indices(bound, later.arguments, target_parameters, start - rows.size, later)
    return replace(
        following(replace(matched, size=size), window),
        windows=blocks,
        num_rows=total,
        dependence="blocks",
        has_new_members=bool(ancestors(bound) & {*members, *dict(rows.latents)}),
        has_paths=is_joint_target(bound),
    )


def _ignores_stand_ins(matched: Matched, window: Window) -> bool:
    """Whether the first new row is as it was, with other values in a table's absent columns."""
    bound, size = matched.bound, matched.rows.size
    changed = matched.with_other_stand_ins(window.arguments, slice(size, None))
    both = scores(bound, window, replace(window, arguments=changed))
    count = size + 1 if is_joint_target(bound) else None
    return unchanged(
        bound, *(of_rows(each.densities, slice(count)) for each in both), tolerance=1e-3
    )


def _is_consistent(bound: BoundModel, window: Window) -> bool:
    """Whether the training rows' parameters are linear in the noise, with the prior of the fit."""
    before, after, linear, actual = trial(bound, _prior_of_parameters, window)
    scale = np.abs(before[1]).max() or 1.0
    return bool(before[1].any()) and unchanged(
        bound,
        (before[0], before[1] / scale, linear),
        (after[0], after[1] / scale, actual),
        tolerance=1e-5,
    )


def _prior_of_parameters(bound: BoundModel, position: Any, window: Window) -> list[Any]:
    process, found = window.conditional, []
    for each, rows in ((process.fitted, process.fitted.wanted), (window, process.known)):

        def parameters(noise: Any, each: Window = each, rows: Any = rows) -> Any:
            return _parameters(_driven(each, noise), rows, bound, position, None, None)

        noise = _noise(each, bound, position, jax.random.key(0))
        mean, matrix = linear_map(parameters, jax.tree.map(jnp.zeros_like, noise))
        probes = np.random.default_rng(0).normal(size=(len(mean), 2))
        found.append((mean, matrix @ (matrix.T @ probes)))
    return [*found, mean + matrix @ ravel_pytree(noise)[0], parameters(noise)]
