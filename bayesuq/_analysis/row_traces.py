"""Which arguments hold the rows, and what each site reads of them, from traces of the model."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.ad_checkpoint import checkpoint_name

from bayesuq._families.wrappers import core, unwrap
from bayesuq._jaxpr.origins import Origin, Origins, names
from bayesuq._jaxpr.rows import LATENT_TAG, Flow, Misaligned, RowFlow, row_axes
from bayesuq._model.arguments import Arguments, is_frame, is_numbers
from bayesuq._model.bound import BoundModel
from bayesuq._model.row_tables import join_rows, take_rows
from bayesuq._model.sites import Message, Site, bijection_of, run_model
from bayesuq._model.targets import CoupledRows, series_site, why_no_rows
from bayesuq._runtime.code_hash import digest
from bayesuq._runtime.programs import tracing

_MAX_CANDIDATES = 96
_MAX_KNOWN = 16
# What a row may read and still be predicted in any order and any company.
_HARMLESS = {"argument", "latent", "statistic", "opaque"}


@dataclass(frozen=True)
class RowArguments:
    """How to present a model with other rows.

    Attributes:
        arrays: Arguments with an entry per row.
        counts: Arguments that hold the number of rows.
        plates: Plates over the rows.
    """

    arrays: tuple[str, ...]
    counts: tuple[str, ...]
    plates: tuple[str, ...]

    def take(self, arguments: Arguments, indices: Any) -> Arguments:
        """The arguments for the rows at `indices`."""
        values = arguments.values
        taken = {name: take_rows(values[name], indices) for name in self.arrays}
        return self.sized(arguments, taken, len(indices))

    def sized(self, arguments: Arguments, values: Mapping[str, Any], size: int) -> Arguments:
        """The arguments with new `values`, for `size` rows."""
        counts = dict.fromkeys(self.counts, size)
        return arguments.updated({**values, **counts}, dict.fromkeys(self.plates, size))

    def joined(self, *parts: Arguments) -> Arguments:
        """The rows of all `parts` in turn, with the other arguments of the last."""
        values = {n: join_rows([part.values[n] for part in parts]) for n in self.arrays}
        return self.sized(parts[-1], values, len(values[self.arrays[0]]))


class SiteFlow(NamedTuple):
    """What a site's distribution, value, and mask or scale read of the rows.

    `axes` are those of its value that grow with the rows.
    """

    distribution: Origins
    value: Origins
    weight: Origins
    axes: tuple[int, ...]
    is_discrete: bool

    @property
    def origins(self) -> Origins:
        return self.distribution | self.value | self.weight


@dataclass(frozen=True, eq=False)
class RowAnalysis:
    """What the model's traces show of its rows.

    Attributes:
        target: The site to predict, or the first of several that might be.
        size: The number of training rows in each of `rows.arrays`.
        latents: The latent sites that grow with the rows, each with its axis.
        causes: For the sites of the rows and those latents, all that they read besides their row.
        statistics: The shapes of the statistics of the rows that the model computes.
        ambiguous: Arguments that were taken for settings, but might count the rows.
    """

    target: str
    rows: RowArguments
    size: int
    sites: Mapping[str, SiteFlow]
    latents: tuple[tuple[str, int], ...]
    causes: Mapping[str, Origins]
    statistics: tuple[tuple[int, ...], ...]
    ambiguous: frozenset[str] = frozenset()

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds of all `causes`; see `row_flow`."""
        return frozenset(origin.kind for found in self.causes.values() for origin in found)

    @property
    def couplings(self) -> frozenset[str]:
        """The kinds that tie a row to other new rows, or to its place among them."""
        return self.kinds - _HARMLESS


# It spares a refit from tracing the model on two other numbers of rows.
_known: dict[Hashable, RowAnalysis | CoupledRows] = {}


def row_analysis(bound: BoundModel) -> RowAnalysis | CoupledRows:
    """The analysis, or why no rows can be found. It is made on first use, and in float64."""
    return bound.astype("float64").derived(_analyse_unless_known)


def _analyse_unless_known(bound: BoundModel) -> RowAnalysis | CoupledRows:
    structure, source = bound.structure, bound.source
    # On 100 rows, `x / 100` and `x / len(x)` have one fingerprint, so the code counts too.
    code = structure.fingerprint, digest(source.function).text, bound.arguments.static
    key = *code, structure.target, structure.row_sites, source.rows
    with tracing(bound.dtype):
        _known[key] = found = _known.pop(key, None) or _analyse(bound)
        if len(_known) > _MAX_KNOWN:
            del _known[next(iter(_known))]
    return found


def _analyse(bound: BoundModel) -> RowAnalysis | CoupledRows:
    sites, values = _sites_of_rows(bound), bound.arguments.values
    if not sites:
        return why_no_rows(bound.structure)
    length = bound.structure.sites[sites[0]].shape[0]
    observed = [values[name] for name in bound.structure.observed_arguments(sites[:1])]
    # A site that leaves out the first values, for their lags, has fewer rows than its argument.
    size = min((len(a) for a in observed if a.ndim and len(a) >= length), default=None)
    if size is None:
        reason = (
            f"site {sites[0]!r} has {length} rows and no argument has as many, so the model "
            "reshapes its data. Pass one entry per row, on the first axis"
        )
        return CoupledRows("unknown", sites[0], reason)
    found: list[RowAnalysis] = []
    failures, required = [], set[str]()
    for rows in islice(_candidates(bound, sites, size), _MAX_CANDIDATES):
        if not required <= set(rows.arrays):
            continue
        try:
            analysis = follow_rows(bound, bound.arguments, rows, size)
        except Misaligned:
            failures.append(
                "its operations change with their number, as a Python loop's or jnp.repeat's do; "
                "use scan or an index"
            )
            continue
        except Exception as error:
            # A wrong guess breaks the model in whatever way its author's code happens to.
            failures.append(next(iter(str(error).splitlines()), type(error).__name__))
            continue
        found.append(analysis)
        if _doubt(bound, analysis) == 0:
            break
        required.update(*(names(analysis.sites[name].origins, "argument") for name in sites))
    if found:
        best = min(found, key=lambda analysis: _doubt(bound, analysis))
        possible = {name for each in found if not each.couplings for name in each.rows.counts}
        return replace(best, ambiguous=frozenset(possible - set(best.rows.counts)))
    reason = (
        f"the model fails on another number of rows ({failures[0]}). Pass all that has an entry "
        "per row as an argument, and name those arguments with rows= when fitting"
    )
    return CoupledRows("unknown", None, reason)


def _sites_of_rows(bound: BoundModel) -> tuple[str, ...]:
    structure = bound.structure
    first = structure.target or series_site(structure)
    return tuple(dict.fromkeys([*([first] if first else []), *structure.row_sites]))


def _doubt(bound: BoundModel, analysis: RowAnalysis) -> float:
    """Zero if all is plain. A setting that merely equals the row count looks like a statistic."""
    if analysis.couplings:
        return np.inf
    # A factor times the number of rows may be a truncation, unless the user says otherwise.
    skipped = ("deterministic", "factor") if bound.source.rows is None else ("deterministic",)
    flows = [f for n, f in analysis.sites.items() if bound.structure.sites[n].role not in skipped]
    unsettled = sum(any(o.kind in ("statistic", "length") for o in f.origins) for f in flows)
    return unsettled and unsettled + len(analysis.statistics)


def _candidates(bound: BoundModel, row_sites: Sequence[str], size: int) -> Iterator[RowArguments]:
    """Guesses, starting from everything that has the rows' length."""
    values, sites, declared = bound.arguments.values, bound.structure.sites, bound.source.rows
    arrays = [
        n
        for n, value in values.items()
        if (is_numbers(value) or is_frame(value)) and value.shape[:1] == (size,)
    ]
    counts = [n for n, value in values.items() if type(value) is int and value == size]
    observed = bound.structure.observed_arguments(row_sites)
    optional = counts + [name for name in arrays if name not in observed]
    if declared is not None:
        arrays = [name for name in arrays if name in declared or name in observed]
        optional = [name for name in counts if name not in declared]

    def plates_around(site_names: Sequence[str]) -> tuple[str, ...]:
        plates = {p: n for name in site_names for p, n in sites[name].plates.items()}
        return tuple(plate for plate, length in plates.items() if length == size)

    plate_choices = dict.fromkeys([plates_around(list(sites)), plates_around(row_sites), ()])
    for num_dropped in range(len(optional) + 1):
        for dropped in combinations(optional, num_dropped):
            for plates in plate_choices:
                yield RowArguments(
                    tuple(name for name in arrays if name not in dropped),
                    tuple(name for name in counts if name not in dropped),
                    plates,
                )


def follow_rows(
    bound: BoundModel, arguments: Arguments, rows: RowArguments, size: int
) -> RowAnalysis:
    """Trace the model on two other numbers of rows than `size`, and compare the traces."""
    # They have no common divisor, and hold every training row, so groups count the same.
    sizes = (2 * size + 1, 3 * size + 2)
    (first, short), (second, long) = (_trace(bound, arguments, rows, size, n) for n in sizes)
    if list(short) != list(long):
        raise Misaligned
    axes = {name: tuple(row_axes(short[name].value, long[name].value)) for name in short}

    def has_one_per_row(name: str) -> bool:
        lengths = [(short[name].value[axis], long[name].value[axis]) for axis in axes[name]]
        return lengths == [sizes]

    untraced = not set(rows.arrays) <= set(arguments.arrays)
    # NumPy may size a latent by something else that it counts, such as missing values.
    latents = [n for n in bound.layout if axes[n] and (has_one_per_row(n) or not untraced)]
    inputs = [
        Flow(frozenset({Origin("argument", name)} if name in rows.arrays else ()))
        for name in sorted(arguments.arrays)
    ]
    inputs += [Flow()] * len(jax.tree.leaves(arguments.units))
    walk = RowFlow(latents, untraced)
    with tracing(np.dtype("float64")):
        results = iter([flow.spent for flow in walk.through((first, second), inputs, ())])
    sites = {
        name: SiteFlow(next(results), next(results), next(results), axes[name], shape.is_discrete)
        for name, shape in short.items()
    }
    causes = {}
    for name in (*_sites_of_rows(bound), *latents):
        causes[name] = frozenset(
            o for o in sites[name].origins if o.kind not in ("argument", "latent", "mixed")
        )
        if bound.structure.sites[name].scanned and axes[name]:
            causes[name] |= {Origin("recursion", "scan")}
        elif not has_one_per_row(name) or (name not in latents and axes[name] != (0,)):
            causes[name] |= {Origin("position")}
        elif axes[name][0] >= short[name].num_batch_axes:
            causes[name] |= {Origin("process" if short[name].is_gaussian else "tied", name)}
    grown = tuple((name, axes[name][0]) for name in latents)
    statistics = tuple(walk.statistics.values())
    return RowAnalysis(_sites_of_rows(bound)[0], rows, size, sites, grown, causes, statistics)


class _Shape(NamedTuple):
    value: tuple[int, ...]
    num_batch_axes: int
    is_gaussian: bool
    is_discrete: bool


def _trace(
    bound: BoundModel, arguments: Arguments, rows: RowArguments, size: int, wanted: int
) -> tuple[Any, dict[str, _Shape]]:
    """The jaxpr of each site's three parts, on `wanted` rows."""
    shapes: dict[str, Any] = {}

    def latent(message: Message) -> Any:
        bijection, shape = bijection_of(message)
        return bijection(checkpoint_name(jnp.zeros(shape), LATENT_TAG + message["name"]))

    def parts(arrays: dict[str, Any], units: Any) -> list[Any]:
        found = []
        traced = replace(resized, arrays=arrays, units=units)
        for name, site in run_model(bound.source.function, traced, latent).items():
            if site.role != "deterministic":
                is_gaussian = isinstance(core(site.distribution), dist.MultivariateNormal)
                batch = jnp.ndim(site.value) - site.distribution.event_dim
                shapes[name] = _Shape(
                    jnp.shape(site.value), batch, is_gaussian, site.distribution.is_discrete
                )
                is_outcome = site.role == "observed" and not site.scanned
                weight = site.weight * site.outcome[1] if is_outcome else site.weight
                found += [_parameters(site, is_gaussian), site.value, weight]
        return found

    values = {
        name: jax.ShapeDtypeStruct((wanted, *value.shape[1:]), value.dtype)
        if name in arguments.arrays
        else take_rows(value, np.arange(wanted) % size)
        for name, value in arguments.values.items()
        if name in rows.arrays
    }
    resized = rows.sized(arguments, values, wanted)
    with tracing(np.dtype("float64")):
        return jax.make_jaxpr(parts)(resized.arrays, resized.units), shapes


def _parameters(site: Site, is_gaussian: bool) -> Any:
    """Something that is computed from all of a site's parameters, and not from its value."""
    if is_gaussian and not site.scanned:
        normal = core(site.distribution)
        return normal.loc[..., None] + normal.scale_tril
    distribution, shape = site.distribution, jnp.shape(site.value)
    if site.role == "observed" and not site.scanned:
        distribution, shape = site.outcome[0], site.outcome[0].shape()
    elif site.role == "observed":
        distribution = unwrap(distribution)[0]
    return distribution.log_prob(jnp.zeros(shape, int if distribution.is_discrete else float))
