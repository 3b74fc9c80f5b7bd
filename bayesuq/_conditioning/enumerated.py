"""Discrete latents that are independent, a chain, or few, and so can be summed over exactly."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.elements import reaches
from bayesuq._analysis.findings import Finding, listed
from bayesuq._conditioning.conditional import Conditional, Given
from bayesuq._conditioning.elimination import Discrete, Elimination
from bayesuq._families.wrappers import core, with_trailing_axes
from bayesuq._jaxpr.origins import Origin, names
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import sites_with
from bayesuq._model.sites import Site, log_joint, unscaled_log_prob
from bayesuq._runtime.code_hash import digest

# Each assignment is a run of the model, and all are held at once.
_MAX_TERMS = 50_000_000
_MAX_ASSIGNMENTS = 2**16
# A value that a row rules out keeps so little weight, in nats, which leaving the row out restores.
_RULED_OUT = 300.0

Run = Callable[[dict[str, Any]], dict[str, Site]]


@dataclass(frozen=True)
class Enumerated(Conditional):
    """`plan` says how to sum, and `text` tells it from other plans."""

    plan: Elimination = field(compare=False)
    text: str

    @classmethod
    def of(cls, bound: BoundModel, unknown: tuple[str, ...]) -> Self | Finding:
        if not set(unknown) <= set(bound.structure.discrete):
            return Finding("conditional", f"not all of {listed(unknown)} are discrete")
        plan = _plan(bound, unknown)
        return plan if isinstance(plan, Finding) else cls(plan, digest(plan).text)

    @property
    def unknown(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.plan.joint + self.plan.local)

    def draw(self, given: Given, key: Any) -> dict[str, Any]:
        return self.plan.draw(self.table(_run_of(given), self.plan.num_units), key)

    def log_evidence(self, given: Given, key: Any = None) -> jax.Array:
        rest = {n: site for n, site in given.sites({}).items() if n not in self.plan.units}
        jacobians = sum(given.sites({})[name].log_jacobian for name in self.plan.units)
        table = self.table(_run_of(given), self.plan.num_units)
        return log_joint(rest) + jacobians + self.plan.log_total(table)

    def table(self, run: Run, num_units: int) -> jax.Array:
        """The terms that read the sites, (units, *assignments). `run` takes their values."""
        return self.plan.table(self._stacked(run, num_units, self._log_probs), num_units)

    def without_each_row(self, given: Given, scored: tuple[str, ...]) -> tuple[Any, Any]:
        """(rows,) these sites' log likelihood given the other rows, and their term in the fit.

        One detection proves that a site is occupied, so no weights on drawn values could do this.
        It needs float64.
        """

        def read(sites: dict[str, Site]) -> Any:
            return self._log_probs(sites), [unscaled_log_prob(sites[name]) for name in scored]

        def by_row(arrays: Any) -> Any:
            return sum(each.reshape(*each.shape[:2], -1).sum(2) for each in arrays)

        terms, plain = self._stacked(_run_of(given), self.plan.num_units, read)
        # The floor is on a row's total: those of several terms would add up to an underflow.
        own, first = by_row(terms[name] for name in scored), terms[scored[0]]
        own = jnp.maximum(own, own.max(axis=0) - _RULED_OUT)
        terms |= {name: jnp.zeros_like(terms[name]) for name in scored}
        terms[scored[0]] += with_trailing_axes(own, first.ndim - 2) / first[0, 0].size
        table = self.plan.table(terms, self.plan.num_units)
        # The gradient of the log total is each unit's posterior over the assignments.
        chances = jax.grad(self.plan.log_total)(table).reshape(len(table), -1)
        units = self._units_by_row(scored[0])[:, 0]
        without = jnp.log(chances[units].T) - own
        total = jax.nn.logsumexp(without, axis=0)
        return jax.nn.logsumexp(without + by_row(plain), axis=0) - total, -total

    def has_one_unit_per_row(self, names: tuple[str, ...]) -> bool:
        """Whether `without_each_row` serves these sites."""
        units = [self._units_by_row(name) for name in names if name in self.plan.units]
        return not np.ptp(np.hstack(units), axis=1).any()

    def one_step_ahead(self, given: Given, target: str) -> jax.Array:
        """(steps,) the log probability of each step of a hidden chain, given those before it."""
        plan = self.plan
        terms = self._stacked(_run_of(given), plan.num_units, self._log_probs)
        rest = terms | {target: jnp.zeros_like(terms[target])}
        gains = plan.log_gains(*(plan.table(each, plan.num_units) for each in (terms, rest)))
        return gains.reshape(-1, len(self._units_by_row(target))).sum(axis=0)

    def _units_by_row(self, target: str) -> np.ndarray:
        """(rows, terms) the unit of each of a site's terms."""
        units = self.plan.units[target]
        units = np.arange(self.plan.num_units) if units is None else units
        return units.reshape(len(units), -1)

    def _log_probs(self, sites: Mapping[str, Site]) -> dict[str, Any]:
        return {name: _guarded_log_prob(sites[name]) for name in self.plan.units}

    def _stacked(self, run: Run, num_units: int, read: Callable[[dict[str, Site]], Any]) -> Any:
        indices = np.arange(math.prod(self.plan.shape))
        return jax.vmap(lambda index: read(run(self.plan.assignment(index, num_units))))(indices)


def _run_of(given: Given) -> Run:
    # Joined into one position, the continuous values would be vectorised with the discrete.
    def run(values: dict[str, Any]) -> dict[str, Site]:
        blocks = {**given.blocks, **{name: value * 1.0 for name, value in values.items()}}
        return sites_with(given.model, blocks, given.data.arguments)

    return run


def _guarded_log_prob(site: Site) -> jax.Array:
    """A class that sets a rate to zero, as in `Poisson(z * rate)`, would make the gradient NaN."""
    family = copy.copy(core(site.distribution))
    bounded = [n for n, c in family.arg_constraints.items() if hasattr(c, "lower_bound")]
    if site.role != "observed" or hasattr(family, "base_dist") or family.event_shape:
        return site.log_prob
    for name in vars(family).keys() & bounded:
        value = getattr(family, name)
        setattr(family, name, jnp.where(value == 0, jax.lax.stop_gradient(value), value))
    return replace(site, distribution=family.expand(site.distribution.batch_shape)).log_prob


def _plan(bound: BoundModel, unknown: tuple[str, ...]) -> Elimination | Finding:
    facts = bound.structure.sites
    sites = [
        Discrete(n, facts[n].shape, *v, facts[n].scanned) for n in unknown if (v := facts[n].values)
    ]
    readers = [n for n, site in facts.items() if n in unknown or site.reads.intersection(unknown)]
    largest = max(sites, key=lambda site: site.size)
    for name in bound.layout.keys() - bound.structure.discrete:
        if names(facts[name].value_from, "latent").intersection(unknown):
            return _declined(f"the support of {name!r} depends on them", "Give it a fixed one")
    as_one = {name: np.zeros(facts[name].batch_shape, int) for name in readers}
    most = min(_MAX_ASSIGNMENTS, _MAX_TERMS // sum(each.size for each in as_one.values()))
    # A unit is one element of the largest sites, or else one entry of their first axis.
    groupings: dict[int | None, list[Discrete]] = {
        None: [site for site in sites if site.shape == largest.shape and site.size > 1],
        0: [
            site._replace(width=site.size // site.shape[0])
            for site in sites
            if len(largest.shape) > 1 and site.shape[:1] == largest.shape[:1]
        ],
    }
    plans, widest = [Elimination(tuple(sites), (), 0, as_one)], ""
    for axis, local in groupings.items():
        if not local:
            continue
        terms = reaches(bound, [tuple((Origin("latent", s.name), axis) for s in local)], readers)[0]
        order, name = max((int(reach.width), name) for name, reach in terms.items())
        widest = widest or name * (order > 1)
        size = local[0].size // local[0].width
        units = {name: _last_units(reach.greatest, size) for name, reach in terms.items()}
        joint = tuple(site for site in sites if all(site.name != each.name for each in local))
        plans.append(Elimination(joint, tuple(local), order, units))
        if not joint and order <= 1:
            break
    if math.prod((best := min(plans, key=_cost)).shape) <= most:
        return best
    if widest:
        return _declined(
            f"one term of site {widest!r} reads several elements of {largest.name!r}, so they are "
            "neither independent nor a Markov chain of low order, and there are too many to try "
            "every combination",
            "Use a continuous prior, such as a horseshoe for spike and slab",
        )
    return _declined(
        f"they have over {most:,} combinations of values",
        "Give each kind of discrete latent one site, with a plate or scan over its elements, or "
        "give them fewer values",
    )


def _cost(plan: Elimination) -> tuple[int, int, bool]:
    """The number of assignments, then what breaks a tie."""
    return math.prod(plan.shape), max(plan.order, 1), not plan.local


def _declined(claim: str, remedy: str) -> Finding:
    return Finding("conditional", claim, remedy=remedy)


def _last_units(greatest: np.ndarray, num_units: int) -> np.ndarray | None:
    if greatest.shape[:1] == (num_units,) and (np.arange(num_units) == greatest.T).all():
        return None
    return np.maximum(greatest, 0).astype(int)
