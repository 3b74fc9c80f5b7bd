"""A model run on past its training rows, with the future drawn as one path."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from bayesuq._families.wrappers import core
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._queries.query import Window
from bayesuq._queries.selection import on_rows

# What a series may go through before its site, besides a shift and a scale; and the way back.
_TRANSFORMS = {
    "identity": (np.positive, jnp.positive),
    "log": (np.log, jnp.exp),
    "log1p": (np.log1p, jnp.expm1),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Feedback:
    """How to write a drawn outcome into the argument that later rows read."""

    argument: str = field(metadata={"static": True})
    transform: str = field(metadata={"static": True})
    shift: Any
    scale: Any

    def undo(self, value: Any) -> Any:
        return _TRANSFORMS[self.transform][1]((value - self.shift) / self.scale)


def find_feedback(name: str, argument: np.ndarray, value: np.ndarray) -> Feedback | None:
    """The way back from a site's `value` to the last rows of its argument, if one is known."""
    argument = argument[len(argument) - len(value) :].astype(float)
    if argument.shape != value.shape:
        return None
    if np.array_equal(argument, value, equal_nan=True):
        return Feedback(name, "identity", 0.0, 1.0)
    known = ~np.isnan(argument)
    for transform, (forward, _) in _TRANSFORMS.items():
        with np.errstate(all="ignore"):
            inner = forward(argument[known])
        if np.isfinite(inner).all() and len(np.unique(inner)) > 2:
            shift, scale = np.polynomial.Polynomial.fit(inner, value[known], 1).convert().coef
            if np.allclose(
                shift + scale * inner, value[known], rtol=0, atol=1e-9 * np.ptp(value[known])
            ):
                return Feedback(name, transform, float(shift), float(scale))
    return None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Continuation(Window):
    """The training rows and then new ones, which are conditioned on them.

    Attributes:
        num_new: How many of the rows are new.
        num_after: How many rows of the arguments follow the new ones, and are never read.
        feedback: Given if a row's distribution reads earlier outcomes.
        block: For a Gaussian process, which block of the new rows this is. Its new values are a
            matter of knowledge, as a new group's effect is; a series' innovations are chance.
    """

    num_new: int = field(default=0, metadata={"static": True})
    feedback: Feedback | None = None
    block: Any = None
    num_after: Any = 0

    @property
    def paths_at_once(self) -> int | None:
        """How many paths to draw side by side. Kernel matrices are too large for that."""
        return None if self.feedback is None else 32

    def site(self, bound: BoundModel, position: Any, member_key: Any, row_key: Any) -> Site:
        """The target on the rows wanted. Where they depend on each other, its value is a path."""
        latent_key = row_key if self.block is None else jax.random.fold_in(member_key, self.block)

        def target(window: Window) -> Site:
            return window.sites(bound, position, member_key, latent_key)[self.target]

        if self.feedback is not None:
            return on_rows(target(self._with_path(target, self.feedback, row_key)), self.indices)
        site = target(self)
        if isinstance(core(site.distribution), dist.MultivariateNormal) and site.value.ndim == 1:
            first = len(site.value) - self.num_new
            return on_rows(_conditioned(site, self.num_new, row_key), self.indices - first)
        return on_rows(site, self.indices)

    def _with_path(self, target: Any, feedback: Feedback, key: Any) -> Window:
        """Draw all new rows again and again with the same noise, each from the last round's past.

        Round k settles row k for good, so this ends at a path drawn step by step, whatever way
        the model has of looking back: a `scan`, slices, or a convolution.
        """
        series = jnp.asarray(self.arguments.arrays[feedback.argument])
        from_end = jnp.arange(self.num_new) - self.num_new - self.num_after

        def holding(future: Any) -> Window:
            values = {feedback.argument: series.at[len(series) + from_end].set(future)}
            return replace(self, arguments=self.arguments.updated(values))

        def draw(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            rounds, _, future = state
            site = target(holding(future))
            new = on_rows(site, len(site.value) + from_end)
            drawn = feedback.undo(new.outcome[0].sample(key)).astype(series.dtype)
            return rounds + 1, (drawn != future).any(), drawn

        start = (0, True, series[len(series) + from_end])
        return holding(jax.lax.while_loop(lambda s: s[1] & (s[0] < self.num_new), draw, start)[2])


def _conditioned(site: Site, num_new: int, key: Any) -> Site:
    """The last values of a multivariate normal given the others: marginals, and one joint draw."""
    normal, old = core(site.distribution), len(site.value) - num_new
    loc, factor = jnp.broadcast_to(normal.loc, site.value.shape), normal.scale_tril
    white = solve_triangular(factor[:old, :old], site.value[:old] - loc[:old], lower=True)
    mean, rest = loc[old:] + factor[old:, :old] @ white, factor[old:, old:]
    path = mean + rest @ jax.random.normal(key, (num_new,))
    return Site("observed", path, dist.Normal(mean, jnp.linalg.norm(rest, axis=1)))
