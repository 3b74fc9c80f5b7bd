"""Latent values that each belong to one row, integrated row by row with importance weights.

The position's own value is weighed beside fresh ones. One over their average likelihood is then an
exact weight for leaving the row out, however few they are; too few only show as a high Pareto k.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import analysis_of, rows_of
from bayesuq._analysis.elements import reaches
from bayesuq._analysis.findings import Finding, listed
from bayesuq._conditioning.conditional import Conditional, Given
from bayesuq._conditioning.forward import Forward
from bayesuq._conditioning.full_conditionals import FieldPrior, given_others
from bayesuq._families.wrappers import with_trailing_axes
from bayesuq._jaxpr.origins import Origin
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site, log_joint, per_row, unscaled_log_prob

Weighing = Callable[[dict[str, Any]], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Weighted(Conditional):
    """Fresh values come from the prior; or half of them, given `near`, from round the posterior.

    Attributes:
        axes: Each site's axis of members.
        members: (rows,) the member that each row reads.
        near: For each site, the mean and sd of its unconstrained values over a fit's draws.
        fields: The sites whose elements each have their prior given the others. That serves to
            leave out one row at a time, so only `log_means` takes them.
    """

    axes: tuple[tuple[str, int], ...] = field(metadata={"static": True})
    members: Any
    near: Mapping[str, Any] | None = None
    num_fresh: int = field(default=32, metadata={"static": True})
    fields: tuple[FieldPrior, ...] = field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, bound: BoundModel, unknown: tuple[str, ...]) -> Self | Finding:
        sites, count, rows = bound.structure.sites, bound.num_rows or 0, rows_of(bound)
        declined = Finding("conditional", f"rows share the elements of {listed(unknown)}")
        readers = [name for name, site in sites.items() if site.reads.intersection(unknown)]
        if not set(readers) <= {*unknown, *bound.row_terms} or any(
            sites[n].masked or sites[n].scanned or not sites[n].can_sample for n in unknown
        ):
            return declined
        shown = dict(rows.latents) if rows.kind == "independent" else {}
        if shown.keys() >= {*unknown} and not rows.arguments.numberings:
            return cls(tuple((name, shown[name]) for name in unknown), np.arange(count))
        if any(count not in sites[name].batch_shape for name in unknown):
            return declined
        axes = {name: sites[name].batch_shape.index(count) for name in unknown}
        numbering = tuple((Origin("latent", name), axis) for name, axis in axes.items())
        terms = reaches(bound, [numbering], readers)[0]
        members = _members([terms[name] for name in readers if name not in unknown], count)
        if members is None or any(terms[name].width for name in unknown):
            return declined
        return cls(tuple(axes.items()), members)

    @classmethod
    def with_field(cls, own: Self | None, bound: BoundModel, prior: FieldPrior) -> Self | None:
        """`own`, and this field too if it is Gaussian and each row reads an element of its own."""
        (name, terms), sites, count = prior, bound.structure.sites, bound.num_rows or 0
        readers = [n for n, site in sites.items() if name in site.reads and n not in terms]
        if sites[name].shape != (count,) or not readers or not {*readers} <= {*bound.row_terms}:
            return own
        degrees = analysis_of(bound).degrees.degrees([name]).terms
        found = reaches(bound, [((Origin("latent", name), 0),)], readers)[0]
        members = _members([found[reader] for reader in readers], count)
        if members is None or max(degrees[term] for term in terms) != 2:
            return own
        if own is None:
            return cls(((name, 0),), members, fields=(prior,))
        if name in own.unknown or not np.array_equal(own.members, members):
            return own
        return replace(own, axes=(*own.axes, (name, 0)), fields=(*own.fields, prior))

    @property
    def unknown(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.axes)

    def log_evidence(self, given: Given, key: Any) -> jax.Array:
        sites = given.sites({})
        rest = {n: s for n, s in sites.items() if n not in (*self.unknown, *given.row_terms)}
        means = self.log_means(given, key, lambda sites: [self._rows(sites, given.row_terms)])
        return log_joint(rest) + means[0].sum()

    def draw(self, given: Given, key: Any) -> dict[str, Any]:
        """Each row keeps one candidate by its weight, which leaves the conditional as it is."""

        def scored(blocks: dict[str, Any], key: Any) -> tuple[Any, Any]:
            sites = given.sites(blocks)
            log_weight = self._log_ratios(sites, blocks) + self._rows(sites, given.row_terms)
            return _finite(log_weight) + jax.random.gumbel(key, log_weight.shape), blocks

        def better(best: Any, key: Any) -> tuple[Any, None]:
            fresh_key, choice_key = jax.random.split(key)
            score, blocks = scored(self._fresh(given, fresh_key, {}), choice_key)
            return (
                jnp.maximum(score, best[0]),
                self._where(score > best[0], blocks, best[1]),
            ), None

        keys = jax.random.split(key, self.num_fresh + 1)
        own = {name: given.blocks[name] for name in self.unknown}
        return jax.lax.scan(better, scored(own, keys[0]), keys[1:])[0][1]

    def log_means(self, given: Given, key: Any, log_terms: Weighing) -> list[jax.Array]:
        """For each (rows,) array of `log_terms(sites)`, the log of its mean under the prior."""
        priors = {prior[0]: given_others(given, prior) for prior in self.fields}

        def weighed(blocks: dict[str, Any]) -> list[Any]:
            sites = given.sites(blocks)
            apart = {name: replace(sites[name], distribution=priors[name]) for name in priors}
            log_ratios = self._log_ratios(sites | apart, blocks)
            return [_finite(log_ratios + term) for term in log_terms(sites)]

        def add(totals: list[Any], key: Any) -> tuple[list[Any], None]:
            return jax.tree.map(
                jnp.logaddexp, totals, weighed(self._fresh(given, key, priors))
            ), None

        own = weighed({name: given.blocks[name] for name in self.unknown})
        totals = jax.lax.scan(add, own, jax.random.split(key, self.num_fresh))[0]
        return [total - np.log(self.num_fresh + 1) for total in totals]

    def _rows(self, sites: Mapping[str, Site], names: tuple[str, ...]) -> Any:
        return sum(per_row(sites[name].log_prob, len(self.members)) for name in names)

    def _by_row(self, terms: Callable[[str], Any]) -> Any:
        """The sum over the sites of each row's member of `terms(site)`."""
        moved = [jnp.moveaxis(terms(name), axis, 0) for name, axis in self.axes]
        return jnp.stack([per_row(each, len(each)) for each in moved]).sum(axis=0)[self.members]

    def _log_ratios(self, sites: Mapping[str, Site], blocks: Mapping[str, Any]) -> Any:
        """(rows,) the prior's density over that of the fresh values."""
        proposal = self._by_row(lambda name: unscaled_log_prob(sites[name]))
        if near := self.near:
            logistic = jax.scipy.stats.logistic.logpdf
            local = self._by_row(lambda name: logistic(blocks[name], *near[name]))
            local -= self._by_row(lambda name: sites[name].log_jacobians)
            proposal = jnp.logaddexp(proposal, local) - np.log(2)
        return self._by_row(lambda name: sites[name].log_prob) - proposal

    def _fresh(self, given: Given, key: Any, priors: Mapping[str, Any]) -> dict[str, Any]:
        prior_key, coin_key, *keys = jax.random.split(key, 2 + len(self.axes))
        rest = tuple(name for name in self.unknown if name not in priors)
        fresh = Forward(rest).draw(given, prior_key) | {
            name: prior.sample(jax.random.fold_in(prior_key, number))
            for number, (name, prior) in enumerate(priors.items())
        }
        if not (near := self.near):
            return fresh
        local = {
            name: near[name][0] + near[name][1] * jax.random.logistic(own, fresh[name].shape)
            for name, own in zip(self.unknown, keys, strict=True)
        }
        return self._where(jax.random.bernoulli(coin_key, shape=self.members.shape), local, fresh)

    def _where(self, rows: Any, first: Mapping[str, Any], second: Mapping[str, Any]) -> Any:
        chosen = rows[jnp.argsort(self.members)]
        return {
            name: jnp.where(
                with_trailing_axes(chosen, first[name].ndim - axis - 1), first[name], second[name]
            )
            for name, axis in self.axes
        }


def _members(readers: list[Any], count: int) -> np.ndarray | None:
    """(rows,) the one member that each row's terms reach, if every member has one row."""
    by_row = [reach.by_row() for reach in readers]
    members = np.max([reach.greatest for reach in by_row], axis=0, initial=-1)
    if any((np.minimum(reach.least, members) != members).any() for reach in by_row):
        return None
    return members.astype(int) if np.array_equal(np.sort(members, None), np.arange(count)) else None


def _finite(log_weights: Any) -> Any:
    return jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights)
