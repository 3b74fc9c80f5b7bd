"""Fitted rows whose missing outcomes other rows read, so that those rows say something of them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to

from bayesuq._analysis.analysis import analysis_of
from bayesuq._analysis.findings import Finding
from bayesuq._conditioning.gaussian import each_given_the_rest
from bayesuq._families.wrappers import core, with_trailing_axes
from bayesuq._model.bound import BoundModel
from bayesuq._model.missing import OBSERVED, UNOBSERVED
from bayesuq._model.sites import Site
from bayesuq._model.source import Batch
from bayesuq._queries.query import Query, Whole
from bayesuq._queries.selection import on_rows, one_of
from bayesuq._queries.window import Window

_FEWEST_DRAWS = 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Smoothing:
    """The training rows, where each missing outcome is given all else in the draw.

    That is normal if the density is quadratic in those outcomes. Otherwise each draw's own imputed
    value is smoothed by a kernel, and shrunk so that the draws keep their mean and variance.

    Attributes:
        gaps: Their flat indices in the target's value.
        kernel: The imputed values' mean and sd, unconstrained, and the kernel's share of that sd.
    """

    gaps: Any
    kernel: Any = None
    paths_at_once: ClassVar[None] = None

    def site(self, window: Window, bound: BoundModel, position: Any, _: Any, key: Any) -> Site:
        """The target on the rows wanted. Its value is a sample, which keeps the draw's gaps."""
        sites, name = window.sites(bound, position), _imputing(window.target)
        site, imputed = replace(window, wanted=None).pick(sites), sites[name].value
        own, block = site.outcome[0], bound.layout[name]
        is_gap = (
            jnp.zeros(own.batch_shape, bool)
            .ravel()
            .at[self.gaps]
            .set(True)
            .reshape(own.batch_shape)
        )
        if self.kernel is None:
            mean, sd = each_given_the_rest(
                lambda values: bound.log_density(
                    position.at[block.start + self.gaps].set(values), Batch(window.arguments)
                ),
                position[block.start + self.gaps],
            )
            loc, scale = (
                jnp.broadcast_to(old, own.shape()).ravel().astype(new.dtype).at[self.gaps].set(new)
                for old, new in ((core(own).loc, mean), (core(own).scale, sd))
            )
            both = dist.Normal(loc.reshape(own.shape()), scale.reshape(own.shape()))
        else:
            both = one_of(
                is_gap.astype(int), [own, self._smoothed(own, block.read(position), imputed)]
            )
        sample = jnp.where(with_trailing_axes(is_gap, own.event_dim), imputed, own.sample(key))
        return on_rows(Site("observed", sample, both), window.wanted)

    def _smoothed(self, own: Any, unconstrained: Any, imputed: Any) -> Any:
        if own.support is dist.constraints.boolean:
            return dist.Bernoulli(imputed * 1.0)
        if isinstance(core(own), dist.CategoricalProbs | dist.CategoricalLogits):
            return dist.Categorical(jax.nn.one_hot(imputed, core(own).probs.shape[-1]))
        if own.is_discrete:
            return dist.DiscreteUniform(imputed, imputed)
        mean, sd, share = self.kernel
        kernel = dist.Normal(mean + jnp.sqrt(1 - share**2) * (unconstrained - mean), share * sd)
        if own.support in (dist.constraints.real, dist.constraints.real_vector):
            return kernel.to_event(own.event_dim)
        return dist.TransformedDistribution(kernel.to_event(own.event_dim), biject_to(own.support))


def _imputing(target: str) -> str:
    return target.removesuffix(OBSERVED) + UNOBSERVED


def _scored(bound: BoundModel, position: Any, window: Window) -> Any:
    return window.pick(window.sites(bound, position)).outcome[1]


def with_gaps_smoothed(bound: BoundModel, query: Query, positions: np.ndarray | None) -> Query:
    """The query of the fitted rows, with imputed outcomes given later rows too."""
    name = _imputing(bound.target)
    if name not in bound.layout or not isinstance(windows := query.windows, Whole):
        return query
    inputs = np.zeros(bound.size, bound.dtype), windows.window
    gaps = np.flatnonzero(~bound.compile(_scored, *inputs, quick=True).numpy(*inputs))
    if not len(gaps) or positions is None:
        return query
    smoothing, sites = Smoothing(gaps), bound.structure.sites
    if (
        sites[bound.target].family != "Normal"
        or analysis_of(bound).degrees.degrees([name]).density != 2
    ):
        block = bound.layout[name]
        draws = positions[:, block.start : block.stop].reshape(-1, *block.shape)
        if len(np.unique(positions, axis=0)) < _FEWEST_DRAWS and not sites[name].values:
            claim = f"its gaps are not Gaussian, and their spread takes {_FEWEST_DRAWS} draws"
            finding = Finding("predict", claim, remedy="Fit with a sampler, such as nuts")
            raise finding.refusal(f"Cannot predict the fitted rows of {bound.target!r}:")
        spread = np.where(draws.std(axis=0) > 0, draws.std(axis=0), 1)
        smoothing = Smoothing(gaps, (draws.mean(axis=0), spread, len(draws) ** -0.2))
    windows = windows._replace(window=replace(windows.window, conditional=smoothing))
    return replace(query, windows=windows, has_paths=True)
