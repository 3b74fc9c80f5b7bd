"""What a model's rows are: which arguments hold them, and whether one row reads another."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

import numpy as np

from bayesuq._analysis.elements import reaches
from bayesuq._analysis.findings import Basis, Finding, listed
from bayesuq._analysis.row_traces import (
    RowArguments,
    RowTraces,
    SiteFlow,
    candidates,
    follow_rows,
    permutations,
    unfollowed,
)
from bayesuq._analysis.untraced import reads_past_untraced
from bayesuq._jaxpr.origins import Origin, Origins, names
from bayesuq._jaxpr.rows import OPAQUE
from bayesuq._model.bound import BoundModel
from bayesuq._model.targets import why_no_rows

Kind = Literal["independent", "process", "series", "field", "unknown"]
_MAX_CANDIDATES = 96
_LAG = Origin("mixing", "a lag")
# What a row may read and still be predicted in any order and any company.
_HARMLESS = {"statistic", "opaque", "layout"}
# With these, a model of a process takes no order of its rows for granted.
_UNORDERED = ("reshape", "dot_general", "triangular_solve", "reduce_sum", "reduce_max", "tile")
_IN_ORDER = "For the rows that follow the training rows, use forecast"
# For each way to read other rows, worst first: what to say of a site, and the remedy.
_COUPLINGS = {
    "field": ("ties the rows' latents to each other, as a map's prior does", (
        "Pass all the fitted rows, in order, with new inputs; for other places, fit with them "
        "included and their targets NaN"
    )),
    "recursion": ("comes from a loop over the rows, so their order matters", _IN_ORDER),
    "tied": ("is, or reads, a latent tied across rows", _IN_ORDER),
    "position": ("depends on where each row stands among the others", _IN_ORDER),
    "mixing": ("reads other rows, through {}", _IN_ORDER),
    "length": ("depends on the number of rows", "Pass that as a float, a fixed setting"),
    "unknown": ("passes its rows through {}, which may mix them", "Apply it by jax.vmap"),
    "process": ("is, or reads, a Gaussian process over the rows", "Use a basis expansion"),
    "statistic": ("reads a statistic of the rows, such as their mean or their number", (
        "Compute it outside the model, and pass it in"
    )),
    "layout": ("does not hold one entry for each row", "Observe all rows, on the first axis"),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Rows:
    """What is known of the rows of the site to predict.

    Attributes:
        kind: `independent`; a Gaussian `process`; a `series`, whose order matters; a `field`, whose
            latents exist for the fitted rows alone; or `unknown`.
        finding: That in words; for any but plainly independent rows, what stands in the way.
        targets: The site to predict, or the sites among which its rows are split.
        size: The number of training rows in each of `arguments.arrays`.
        latents: The latent sites that grow with the rows, each with its axis.
        causes: For the sites of the rows and those latents, all that they read besides their row.
        statistics: The shapes of the statistics of the rows that the model computes.
        ambiguous: Arguments that were taken for settings, but might count the rows.
    """

    kind: Kind
    finding: Finding
    targets: tuple[str, ...] = ()
    size: int = 0
    arguments: RowArguments = field(default_factory=RowArguments)
    sites: Mapping[str, SiteFlow] = field(default_factory=dict)
    latents: tuple[tuple[str, int], ...] = ()
    causes: Mapping[str, Origins] = field(default_factory=dict)
    statistics: tuple[tuple[int, ...], ...] = ()
    ambiguous: frozenset[str] = frozenset()

    @property
    def target(self) -> str:
        return self.targets[0]

    @property
    def reads(self) -> frozenset[str]:
        """The kinds of all `causes`; see `_jaxpr.rows`."""
        return frozenset(origin.kind for found in self.causes.values() for origin in found)

    @property
    def is_proved(self) -> bool:
        """Whether traces show that each row's term is computed from that row alone."""
        return self.kind == "independent" and not self.reads

    @property
    def is_rearranged(self) -> bool:
        """Whether the target's first axis is something else than the arguments' rows."""
        is_shortened = self.kind == "series" and self.sites[self.target].axes == (0,)
        return Origin("layout") in self.causes.get(self.target, ()) and not is_shortened

    @property
    def weighable(self) -> bool:
        """Whether, as far as traces show, a row of weight 0 is as good as absent."""
        return self.kind == "independent" and self.reads <= {"opaque"}

    @property
    def rest_is_fixed(self) -> bool:
        """Whether all the other terms stay the same when rows are left out."""
        return not any(f.origins or f.axes for n, f in self.sites.items() if n not in self.causes)


def find_rows(bound: BoundModel) -> Rows:
    structure, values = bound.structure, bound.arguments.values
    sites = tuple(dict.fromkeys([*structure.targets, *structure.row_sites]))
    observed = [values[name] for name in sorted(structure.observed_arguments(sites[:1]))]
    lengths = [len(value) for value in observed if np.ndim(value)]
    if not lengths or not structure.sites[sites[0]].shape:
        claim, remedy = why_no_rows(structure)
        return Rows("unknown", Finding("rows", claim, remedy=remedy), structure.targets)
    # A site that leaves out the first values, for their lags, has fewer rows than its argument.
    length = structure.sites[sites[0]].shape[0]
    size = min((each for each in lengths if each >= length), default=max(lengths))
    found: list[Rows] = []
    failures, required = [], set[str]()
    for guess in islice(candidates(bound, sites, size), _MAX_CANDIDATES):
        if not required <= set(guess.arrays):
            continue
        try:
            rows = _followed(bound, sites, guess, size)
        except Exception as error:
            # A wrong guess breaks the model in whatever way its author's code happens to.
            failures.append(next(iter(str(error).splitlines()), type(error).__name__))
            continue
        found.append(rows)
        if rows.arguments.numberings:  # If the index can number groups instead, it does.
            continue
        if _doubt(bound, rows) == 0:
            break
        required.update(*(names(rows.sites[name].origins, "argument") for name in sites))
    if not found:
        return _of_fixed_size(bound, sites, size, failures[0])
    best = _by_elements(
        bound, min(found, key=lambda rows: (_doubt(bound, rows), bool(rows.arguments.numberings)))
    )
    possible = {n for each in found if each.kind == "independent" for n in each.arguments.counts}
    return replace(best, ambiguous=frozenset(possible - set(best.arguments.counts)))


def _followed(bound: BoundModel, sites: tuple[str, ...], guess: RowArguments, size: int) -> Rows:
    """An index that gives each row its own latent says no more than the row's place does."""
    rows = _described(bound, sites, guess, size, follow_rows(bound, bound.arguments, guess, size))
    numberings = tuple(name for name in permutations(bound) if name in guess.arrays)
    if numberings and rows.latents and rows.kind != "independent" and not guess.counts:
        guess = replace(guess, numberings=numberings)
        traces = follow_rows(bound, bound.arguments, guess, size)
        numbered = _described(bound, sites, guess, size, traces)
        return numbered if numbered.kind in ("independent", "process") else rows
    return rows


def _described(
    bound: BoundModel, sites: tuple[str, ...], guess: RowArguments, size: int, traces: RowTraces
) -> Rows:
    structure, latents, causes = bound.structure, dict(traces.latents), {}
    factors = [n for n in structure.row_factors if traces.sites[n].is_by_row]
    for name in (*sites, *latents):
        flow = traces.sites[name]
        found = {o for o in flow.origins if o.kind not in ("argument", "latent", "mixed")}
        if not set(guess.arrays) <= set(bound.arguments.arrays):
            found.add(OPAQUE)
        if structure.sites[name].scanned and 0 in flow.axes:
            found.add(Origin("recursion", "scan"))
        if name not in latents and not (flow.is_by_row and flow.axes == (0,)):
            found.add(Origin("layout"))
        elif not flow.is_by_row:
            found.add(Origin("mixing", "reshape"))
        if flow.event:
            kind = {"joint": "process", "tied": "field" if name in latents else "tied"}
            found.add(Origin(kind.get(flow.event, "tied"), name))
        causes[name] = frozenset(found)
    for name, flow in traces.sites.items():
        is_prior = name not in causes and not names(structure.sites[name].value_from, "argument")
        if is_prior and latents.keys() & names(flow.origins, "latent") and _ties(flow):
            causes[name] = frozenset({Origin("field", name)})
    causes |= {name: frozenset() for name in factors if _is_own(traces.sites[name])}
    if reads_past_untraced(bound, sites[0], guess):
        causes[sites[0]] |= {_LAG}
    targets = structure.targets or sites[:1]
    rows = Rows(
        "unknown", _NO_FINDING, targets, size, guess, *traces[:2], causes, traces.statistics
    )
    return _classified(bound, rows, "proved")


_NO_FINDING = Finding("rows", "")


def _is_own(flow: SiteFlow) -> bool:
    return flow.axes == (0,) and all(
        o.kind in ("argument", "latent", "opaque") for o in flow.origins
    )


def _ties(flow: SiteFlow) -> bool:
    """Whether a term that reads per-row latents joins several, and no row's data."""
    kinds = {origin.kind for origin in flow.origins}
    return bool(kinds & {"tied", "mixing"}) and not kinds & {"argument", "mixed"}


def _classified(bound: BoundModel, rows: Rows, basis: Basis) -> Rows:
    """With the kind and the finding that its causes imply."""
    causes = frozenset().union(*rows.causes.values())
    ordered = {o for o in causes if o.kind not in _HARMLESS and o.kind != "process"}
    kind: Kind = "series" if ordered else "independent"
    if "field" in rows.reads:
        kind = "field"
    elif "process" in rows.reads and not reads_past(rows):
        is_loose = all(o.kind == "unknown" or o.name in _UNORDERED for o in ordered)
        kind = "process" if is_loose else kind
    elif "process" in rows.reads and not ordered:
        kind = "process"
    basis = "tested" if "opaque" in rows.reads else basis
    for cause, (text, remedy) in _COUPLINGS.items():
        if kind == "process" and cause != "process":
            continue
        for site, origins in rows.causes.items():
            if found := sorted(origin.name for origin in origins if origin.kind == cause):
                claim = f"the model couples its rows: site {site!r} {text.format(found[0])}"
                return replace(rows, kind=kind, finding=Finding("rows", claim, basis, remedy))
    claim = f"the {rows.size:,} rows of {listed(rows.arguments.arrays)} are independent"
    return replace(rows, kind=kind, finding=Finding("rows", claim, basis))


def reads_past(rows: Rows) -> bool:
    """Whether the target's distribution is computed from other rows' outcomes."""
    flow = rows.sites[rows.target]
    own = names(flow.value, "argument") | names(flow.value, "mixed")
    read = names(flow.distribution, "mixed") | names(flow.distribution, "argument")
    is_ordered = any(o.kind in ("mixing", "recursion", "unknown") for o in flow.distribution)
    return _LAG in rows.causes[rows.target] or (is_ordered and bool(own) and own <= read)


def _doubt(bound: BoundModel, rows: Rows) -> float:
    """Zero if all is plain. A setting that merely equals the row count looks like a statistic."""
    if rows.kind != "independent" or not rows.sites[rows.target].axes:
        return np.inf
    # A factor times the number of rows may be a truncation, unless the user says otherwise.
    sites, has_say = bound.structure.sites, bound.source.rows is not None
    flows = [f for n, f in rows.sites.items() if has_say or sites[n].role != "factor"]
    unsettled = sum(any(o.kind in ("statistic", "length") for o in f.origins) for f in flows)
    return unsettled and unsettled + len(rows.statistics)


def _by_elements(bound: BoundModel, rows: Rows) -> Rows:
    """Rows that meet on the way may part again, as in `diag(x @ A @ x.T)`.

    That is shown for this number of rows alone, so new rows are tried as NumPy's work is.
    """
    unsure = {"mixing", "unknown"}
    if rows.kind != "series" or rows.reads - _HARMLESS - unsure or reads_past(rows):
        return rows
    if not set(rows.arguments.arrays) <= set(bound.arguments.arrays):
        return rows
    numbering = [(Origin("argument", name), 0) for name in rows.arguments.arrays]
    numbering += [(Origin("latent", name), axis) for name, axis in rows.latents]
    if any(not rows.sites[name].is_by_row for name, _ in rows.latents):
        return rows
    terms = reaches(bound, [tuple(numbering)], rows.causes, for_any_data=True)[0]
    if any(reach.width for reach in terms.values()):
        return rows
    causes = {
        name: frozenset({OPAQUE, *(origin for origin in found if origin.kind not in unsure)})
        for name, found in rows.causes.items()
    }
    return _classified(bound, replace(rows, causes=causes), "tested")


def _of_fixed_size(bound: BoundModel, sites: tuple[str, ...], size: int, failure: str) -> Rows:
    """The rows of a model that runs on no other number of them."""
    structure, guess = bound.structure, next(candidates(bound, sites, size))
    latents = {
        name: structure.sites[name].shape.index(size)
        for name in bound.layout
        if size in structure.sites[name].shape
    }
    traces = unfollowed(bound, guess, latents, Origin("unknown"))
    claim = f"the model fails on another number of rows ({failure})"
    remedy = (
        "Pass all that has an entry per row as an argument, and name those arguments with rows= "
        "when fitting; or pass all the fitted rows, with units='same'"
    )
    rows = Rows("unknown", Finding("rows", claim, "tested", remedy), structure.targets or sites[:1])
    rows = replace(rows, size=size, arguments=guess, sites=traces.sites, latents=traces.latents)
    for name, site in structure.sites.items():
        is_joint = name in latents and latents[name] >= len(site.batch_shape)
        is_prior = site.is_factor and not structure.observed_arguments(sites) & names(
            site.density_from, "argument"
        )
        if is_joint or (is_prior and site.reads & latents.keys()):
            causes = {name: frozenset({Origin("field", name)}), rows.target: frozenset()}
            return _classified(bound, replace(rows, causes=causes), "guessed")
    return rows
