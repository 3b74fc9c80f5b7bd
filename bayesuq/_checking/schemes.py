"""What it means to leave a row out of a model: which terms are its own, and what is integrated."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bayesuq._analysis.analysis import GAUSSIAN, analysis_of, rows_of
from bayesuq._analysis.elements import reaches
from bayesuq._analysis.findings import Finding, listed
from bayesuq._analysis.rows import reads_past
from bayesuq._conditioning.conditional import Conditional
from bayesuq._conditioning.enumerated import Enumerated
from bayesuq._conditioning.gaussian import Gaussian
from bayesuq._conditioning.solvers import condition
from bayesuq._conditioning.weighted import Weighted
from bayesuq._errors import DataError
from bayesuq._families.joint import JOINT_NAMES
from bayesuq._jaxpr.origins import Origin, names
from bayesuq._model.bound import BoundModel
from bayesuq._model.targets import why_no_rows
from bayesuq._queries.new_data import fitted_query
from bayesuq._queries.row_factors import with_row_factors
from bayesuq._rewriting.discrete import sum_of
from bayesuq._rewriting.markov_fields import field_priors

ONE_STEP = "one step ahead"
LEAVE_ONE_OUT = "leave-one-out"
LATER_ROWS = "is scored given later rows too"
# The dense filter's time is cubic in the states.
_MAX_STATES = 600


@dataclass(frozen=True)
class Part:
    """Sites that are scored together, row by row.

    Attributes:
        factors: The other terms that belong to those rows.
        solver: What sums or integrates out the latents that those rows share, if anything does.
        is_ahead: Whether a row is given only the rows before it.
    """

    sites: tuple[str, ...]
    size: int
    factors: tuple[str, ...] = ()
    solver: Conditional | None = None
    is_ahead: bool = False


class Scheme(NamedTuple):
    """How a model's rows are scored. The parts' rows follow one another, unless `order` says.

    Attributes:
        bound: The model. Its data carry a `Weighted`, if rows have latents of their own.
        order: (rows,) where each row stands among those of the parts.
    """

    bound: BoundModel
    parts: tuple[Part, ...]
    name: str
    notes: tuple[str, ...] = ()
    order: np.ndarray | None = None

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.sites)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


def observed_sites(bound: BoundModel) -> tuple[str, ...]:
    """The target; or, if the model has none, every site that observes data."""
    structure = bound.structure
    found = {
        name: site
        for name, site in structure.sites.items()
        if site.role == "observed" and site.reads and not names(site.value_from, "latent")
    }
    # Data may also be held in global variables.
    chosen = structure.targets or [n for n, site in found.items() if site.value_from] or found
    if not chosen:
        claim, remedy = why_no_rows(structure)
        raise Finding("rows", claim, remedy=remedy).refusal("Cannot score rows, since")
    if missing := structure.observed_arguments(chosen) & {*bound.source.placeholders}:
        raise DataError(f"This fit has no {min(missing)!r} to check. Add it to the data.")
    return tuple(chosen)


def scheme_of(bound: BoundModel, positions: np.ndarray | None) -> Scheme:
    """`positions` are the fit's draws, if there are any yet."""
    sites, structure = observed_sites(bound), bound.structure
    if structure.discrete:
        bound = bound.astype("float64")
    is_joint = len(sites) == 1 or set(sites) == set(structure.row_sites)
    parts = [_part(bound, each) for each in ([sites] if is_joint else [(n,) for n in sites])]
    notes = [note for part in parts for note in _notes(bound, part)]
    name = ONE_STEP if all(part.is_ahead for part in parts) else LEAVE_ONE_OUT
    if not is_joint:
        _refuse_factors(bound, sites, positions)
        if order := _split_order(bound, parts):
            return Scheme(bound, tuple(parts), name, tuple(notes), order[0])
        notes.append(f"The rows of {_some(sites)} are scored in turn. Choose one with target=.")
        return Scheme(bound, tuple(parts), f"{name}, by site", tuple(dict.fromkeys(notes)))
    own = None if parts[0].solver else _own_latents(bound, sites, positions)
    bound, factors = with_row_factors(bound, positions)
    if len(sites) > 1:
        name += ", jointly by row"
        notes.append(f"A row of {listed(sites)} is left out as one. Choose one with target=.")
    elif structure.sites[sites[0]].family in JOINT_NAMES and name == LEAVE_ONE_OUT:
        name += ", by element" * (structure.sites[sites[0]].batch_shape == ())
    if own:
        bound = bound.with_state(own)
        notes.append(f"Each row's {listed(own.unknown)} was integrated out.")
    return Scheme(bound, (replace(parts[0], factors=factors),), name, tuple(notes))


def _some(sites: tuple[str, ...]) -> str:
    return listed(sites) if len(sites) < 6 else f"{sites[0]!r} and {len(sites) - 1} other sites"


def _part(bound: BoundModel, sites: tuple[str, ...]) -> Part:
    structure, facts = bound.structure, bound.structure.sites[sites[0]]
    part = Part(sites, facts.shape[0] if facts.shape else 1)
    read = frozenset().union(*(structure.sites[name].reads for name in sites))
    states = [n for n in structure.ancestors(sites[0]) if analysis_of(bound).is_series(n)]
    if facts.scanned and structure.targets == sites:
        states += [n for n, _ in rows_of(bound).latents if n in read and n not in states]
    states = [name for name in states if name not in bound.arguments.static.gaps]
    if read.intersection(structure.discrete) and not _has_continuous_own(bound, sites):
        solver = sum_of(bound)
        assert isinstance(solver, Enumerated)
        if facts.scanned and solver.plan.is_chain and _is_alone(bound, sites, solver.unknown):
            return replace(part, solver=solver, is_ahead=True)
        if not solver.has_one_unit_per_row(sites):
            claim = f"a row of {sites[0]!r} reads several discrete latents that other rows share"
            finding = Finding("loo", claim, remedy="Put their axis first, or use bq.cross_validate")
            raise finding.refusal("Cannot leave single rows out, since")
        return replace(part, solver=solver, is_ahead=is_lagged(bound, sites[0]))
    if facts.scanned and states:
        gaussian = _filter(bound, sites[0], tuple(states))
        return replace(part, solver=gaussian, is_ahead=bool(gaussian) or is_lagged(bound, sites[0]))
    is_walk = facts.family in ("GaussianRandomWalk", "GaussianStateSpace") and not facts.batch_shape
    return replace(part, is_ahead=is_walk or facts.scanned or is_lagged(bound, sites[0]))


def is_lagged(bound: BoundModel, site: str) -> bool:
    """Whether a site's distribution is computed from its own data in other rows."""
    structure = bound.structure
    own = structure.observed_arguments([site])
    read = [structure.sites[name].distribution_from for name in (site, *structure.ancestors(site))]
    is_read = own <= names(frozenset().union(*read), "argument")
    if not own or not (is_read or own - bound.arguments.arrays.keys()):
        return False
    rows = rows_of(bound.aimed_at(site))
    return is_read if rows.kind == "unknown" else reads_past(rows)


def _is_alone(bound: BoundModel, sites: tuple[str, ...], latents: tuple[str, ...]) -> bool:
    """Whether no other observation reads these latents."""
    others = [s for n, s in bound.structure.sites.items() if n not in sites and s.role != "latent"]
    return not any(site.reads.intersection(latents) for site in others)


def _filter(bound: BoundModel, site: str, states: tuple[str, ...]) -> Gaussian | None:
    """The solver that integrates a series' states out, if it is linear and Gaussian in them."""
    if bound.structure.sites[site].family != "Normal" or not _is_alone(bound, (site,), states):
        return None
    solver = condition(bound, (*states, *_first_states(bound, site, states)), [Gaussian.of])
    if not isinstance(solver, Gaussian):
        solver = condition(bound, states, [Gaussian.of])
    return solver if isinstance(solver, Gaussian) and solver.sparsity.size <= _MAX_STATES else None


def _first_states(bound: BoundModel, site: str, states: tuple[str, ...]) -> list[str]:
    """Gaussian sites that start the series: unlike parameters, they are not in its last step."""
    sites = bound.structure.sites
    steps = [name for name in (site, *states) if sites[name].scanned]
    read = frozenset().union(*(sites[name].reads for name in steps)) - set(states)
    found = [n for n in bound.layout if n in read and sites[n].family in GAUSSIAN]
    found = [name for name in found if _is_alone(bound, (site,), (name,))]
    numberings = [((Origin("latent", name), None),) for name in found]
    terms = reaches(bound, numberings, steps) if found else []
    return [
        name
        for name, each in zip(found, terms, strict=True)
        if not any(np.isfinite(reach.greatest[-1]).any() for reach in each.values())
    ]


def _candidates(bound: BoundModel, sites: tuple[str, ...]) -> list[str]:
    structure = bound.structure
    read = frozenset().union(*map(structure.ancestors, sites))
    if not set(sites) <= set(structure.row_sites) or not bound.treatment.interpret_parameters:
        return []
    return [
        n for n in bound.layout if n in read and bound.num_rows in structure.sites[n].batch_shape
    ]


def _has_continuous_own(bound: BoundModel, sites: tuple[str, ...]) -> bool:
    """Whether each row's discrete latents go with continuous ones, so that all are drawn."""
    own, discrete = _candidates(bound, sites), set(bound.structure.discrete)
    is_mixed = discrete <= set(own) and not discrete.issuperset(own)
    return is_mixed and isinstance(condition(bound, own, [Weighted.of]), Weighted)


def _own_latents(
    bound: BoundModel, sites: tuple[str, ...], positions: np.ndarray | None
) -> Weighted | None:
    """A latent of one row moves far when that row is left out, which weights cannot follow."""
    own = _candidates(bound, sites)
    found = condition(bound, own, [Weighted.of]) if own else None
    if isinstance(found, Finding) and len(own) > 1:
        own = [n for n in own if isinstance(condition(bound, [n], [Weighted.of]), Weighted)]
        found = condition(bound, own, [Weighted.of]) if own else None
    solver = found if isinstance(found, Weighted) else None
    if set(sites) <= set(bound.structure.row_sites) and not bound.structure.discrete:
        # A second field's prior may read the first, so each row has one at most.
        for prior in field_priors(bound)[:1]:
            solver = Weighted.with_field(solver, bound, prior)
    if solver is None or positions is None or {*solver.unknown} & {*bound.structure.discrete}:
        return solver
    moments = positions.mean(axis=0), np.maximum(positions.std(axis=0), 1e-6)
    near = {name: tuple(map(bound.layout[name].read, moments)) for name in solver.unknown}
    return replace(solver, near=near)


def _notes(bound: BoundModel, part: Part) -> list[str]:
    facts, name = bound.structure.sites[part.sites[0]], part.sites[0]
    if part.is_ahead:
        return [
            f"Each row of {name!r} is scored given the rows before it, under parameters that were "
            "fitted to later rows too. bq.backtest fits the past alone."
        ]
    if facts.scanned or any(map(analysis_of(bound).is_series, bound.structure.ancestors(name))):
        return [f"Each row of {name!r} {LATER_ROWS}. For forecasts, use bq.backtest."]
    return []


def _refuse_factors(
    bound: BoundModel, sites: tuple[str, ...], positions: np.ndarray | None
) -> None:
    facts = bound.structure.sites
    if not any(site.role == "factor" and site.reads for site in facts.values()):
        return
    for name in (name for name in sites if facts[name].shape):
        if factors := with_row_factors(bound.aimed_at(name), positions)[1]:
            claim = f"a factor, {factors[0].strip('/')!r}, belongs to the rows of {name!r}"
            finding = Finding("loo", claim, remedy=f"Score one site, as in target={name!r}")
            raise finding.refusal("Cannot score all sites at once, since")


def _split_order(bound: BoundModel, parts: list[Part]) -> tuple[np.ndarray] | None:
    """Where sites share out the rows of one argument, that argument's order."""
    if not bound.structure.targets or not rows_of(bound).is_rearranged:
        return None
    query = fitted_query(bound)
    places = query.chunk(0, query.num_rows).wanted
    starts = np.cumsum([0, *(part.size for part in parts[:-1])])
    return (np.where(places >= 0, places + starts, 0).sum(axis=1),)
