"""What each site reads of the rows, from traces of the model on two numbers of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._families.joint import is_joint, scale_factor
from bayesuq._families.sequential import sequential
from bayesuq._families.wrappers import core, unwrap
from bayesuq._jaxpr.graph import Graph, Misaligned, pair, trace
from bayesuq._jaxpr.origins import Origin, Origins, names
from bayesuq._jaxpr.rows import LATENT_TAG, OPAQUE, Flow, RowFlow, row_axes
from bayesuq._jaxpr.tags import tagged
from bayesuq._model.arguments import Arguments, is_frame, is_numbers
from bayesuq._model.bound import BoundModel
from bayesuq._model.row_tables import join_rows, take_rows
from bayesuq._model.sites import Message, Site, bijection_of, run_model
from bayesuq._runtime.programs import tracing

_CHANGING = Origin("unknown", "operations that change with the number of rows")


@dataclass(frozen=True)
class RowArguments:
    """How to present a model with other rows.

    Attributes:
        arrays: Arguments with an entry per row.
        counts: Arguments that hold the number of rows.
        plates: Plates over the rows.
        numberings: Those of `arrays` that only give each row a latent of its own, as `arange` does.
    """

    arrays: tuple[str, ...] = ()
    counts: tuple[str, ...] = ()
    plates: tuple[str, ...] = ()
    numberings: tuple[str, ...] = ()

    def take(self, arguments: Arguments, indices: Any) -> Arguments:
        """The arguments for the rows at `indices`."""
        values = arguments.values
        taken = {name: take_rows(values[name], indices) for name in self.arrays}
        return self.sized(arguments, taken, len(indices))

    def sized(self, arguments: Arguments, values: Mapping[str, Any], size: int) -> Arguments:
        """The arguments with new `values`, for `size` rows."""
        counted: dict[str, Any] = {name: np.arange(size) for name in self.numberings}
        counted |= dict.fromkeys(self.counts, size)
        return arguments.updated({**values, **counted}, dict.fromkeys(self.plates, size))

    def joined(self, *parts: Arguments) -> Arguments:
        """The rows of all `parts` in turn, with the other arguments of the last."""
        values = {n: join_rows([part.values[n] for part in parts]) for n in self.arrays}
        return self.sized(parts[-1], values, len(values[self.arrays[0]]))


class SiteFlow(NamedTuple):
    """What a site's distribution, value, and mask or scale read of the rows.

    Attributes:
        axes: Those of its value that grow with the rows.
        is_by_row: Whether that is one axis, with just one entry for each row.
        event: If that axis lies within one event: `joint`, for a multivariate normal or t;
            `sequential`, if each element's distribution given earlier ones is known; or `tied`.
    """

    distribution: Origins
    value: Origins
    weight: Origins
    axes: tuple[int, ...] = ()
    is_by_row: bool = False
    event: str = ""
    is_discrete: bool = False

    @property
    def origins(self) -> Origins:
        return self.distribution | self.value | self.weight


class RowTraces(NamedTuple):
    """The sites' flows, the latents that grow with their axes, and the statistics' shapes."""

    sites: Mapping[str, SiteFlow]
    latents: tuple[tuple[str, int], ...] = ()
    statistics: tuple[tuple[int, ...], ...] = ()


def candidates(bound: BoundModel, row_sites: Sequence[str], size: int) -> Iterator[RowArguments]:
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


def permutations(bound: BoundModel) -> tuple[str, ...]:
    """The indices among the arguments that hold each of 0, 1, ... once."""
    indices = {
        n: bound.arguments.arrays[n] for n in sorted(bound.structure.dataflow.index_arguments)
    }
    return tuple(
        name
        for name, index in indices.items()
        if index.ndim == 1 and index.max(initial=0) == len(index) - 1
        if np.array_equal(np.sort(index), np.arange(len(index)))
    )


def follow_rows(
    bound: BoundModel,
    arguments: Arguments,
    rows: RowArguments,
    size: int,
    sizes: tuple[int, int] | None = None,
) -> RowTraces:
    """Trace the model of `size` rows on two other `sizes`, and compare the traces."""
    # They have no common divisor, and hold every training row, so groups count the same.
    sizes = sizes or (2 * size + 1, 3 * size + 2)
    (first, short), (second, long) = (_trace(bound, arguments, rows, size, n) for n in sizes)
    if list(short) != list(long):
        raise ValueError("its sites change with the number of rows, as in a Python loop; use scan")
    axes = {name: tuple(row_axes(short[name].value, long[name].value)) for name in short}
    by_row = {n: [(short[n].value[a], long[n].value[a]) for a in axes[n]] == [sizes] for n in axes}
    untraced = not set(rows.arrays) <= set(arguments.arrays)
    # NumPy may size a latent by something else that it counts, such as missing values.
    latents = {n: axes[n][0] for n in bound.layout if axes[n] and (by_row[n] or not untraced)}
    inputs = [
        Flow(own=(True,))
        if name in rows.numberings
        else Flow(frozenset({Origin("argument", name)} if name in rows.arrays else ()))
        for name in sorted(arguments.arrays)
    ]
    inputs += [Flow()] * (len(first.inputs) - len(inputs))
    walk, flows = RowFlow(latents, untraced), unfollowed(bound, rows, latents, _CHANGING).sites
    with suppress(Misaligned), tracing(np.dtype("float64")):
        pair(first, second)
        results = iter([flow.spent for flow in walk.through(first, inputs)])
        flows = {name: SiteFlow(next(results), next(results), next(results)) for name in short}
    sites = {
        name: flows[name]._replace(
            axes=axes[name],
            is_by_row=by_row[name],
            event=shape.event if axes[name] and axes[name][0] >= shape.num_batch_axes else "",
            is_discrete=shape.is_discrete,
        )
        for name, shape in short.items()
    }
    return RowTraces(sites, tuple(latents.items()), tuple(v.shape for v in walk.statistics))


def unfollowed(
    bound: BoundModel, rows: RowArguments, latents: Mapping[str, int], cause: Origin
) -> RowTraces:
    """The most cautious flows: whatever reads the rows at all may read any of them."""
    of_rows = {Origin("argument", n) for n in rows.arrays} | {Origin("latent", n) for n in latents}
    untraced = frozenset({OPAQUE} if set(rows.arrays) - set(bound.arguments.arrays) else ())

    def flow(origins: Origins) -> Origins:
        read = origins & of_rows
        return frozenset({Origin("mixed", n) for n in names(read, "argument")} | read | untraced)

    sites = {}
    for name, site in bound.structure.sites.items():
        parts = [*map(flow, (site.distribution_from, site.value_from, site.mask_from))]
        reads_rows = any(parts) and site.role != "deterministic"
        sites[name] = SiteFlow(parts[0] | ({cause} if reads_rows else set()), parts[1], parts[2])
    kept = {n: f for n, f in sites.items() if bound.structure.sites[n].role != "deterministic"}
    return RowTraces(kept, tuple(latents.items()))


class _Shape(NamedTuple):
    value: tuple[int, ...]
    num_batch_axes: int
    event: str
    is_discrete: bool


def _trace(
    bound: BoundModel, arguments: Arguments, rows: RowArguments, size: int, wanted: int
) -> tuple[Graph, dict[str, _Shape]]:
    """The graph of each site's distribution, value and weight, on `wanted` rows."""
    shapes: dict[str, _Shape] = {}

    def latent(message: Message) -> Any:
        bijection, shape = bijection_of(message)
        return bijection(tagged(jnp.zeros(shape), LATENT_TAG + message["name"]))

    def parts(arrays: dict[str, Any], buffers: Any) -> list[Any]:
        found = []
        traced = replace(resized, arrays=arrays, buffers=buffers)
        for name, site in run_model(bound.source.function, traced, latent).items():
            if site.role != "deterministic":
                family, shape = site.distribution, jnp.shape(site.value)
                # A plate repeats one value's term for each of its members.
                if len(shape) == family.event_dim and not site.scanned:
                    shape = family.batch_shape + shape
                event = "sequential" if sequential(family) else "tied"
                if is_joint(family) and (event == "sequential" or site.role == "observed"):
                    event = "joint"
                shapes[name] = _Shape(
                    shape, len(shape) - family.event_dim, event, family.is_discrete
                )
                is_outcome = site.role == "observed" and not site.scanned
                weight = site.weight * site.outcome[1] if is_outcome else site.weight
                # A factor's value is empty, and how it was made says nothing.
                found += [_parameters(site), site.value if 0 not in shape else 0.0, weight]
        return found

    values = {
        name: jax.ShapeDtypeStruct((wanted, *value.shape[1:]), value.dtype)
        if name in arguments.arrays
        else take_rows(value, np.arange(wanted) % size)
        for name, value in arguments.values.items()
        if name in rows.arrays
    }
    resized = rows.sized(arguments, values, wanted)
    with tracing(bound.dtype):
        return trace(parts, resized.arrays, resized.buffers)[0], shapes


def _parameters(site: Site) -> Any:
    """Something that is computed from all of a site's parameters, and not from its value."""
    if is_joint(site.distribution) and not site.scanned:
        family = core(site.distribution)
        return jnp.expand_dims(family.loc, -1) + scale_factor(family)
    distribution, shape = site.distribution, jnp.shape(site.value)
    if site.role == "observed" and not site.scanned:
        distribution, shape = site.outcome[0], site.outcome[0].shape()
    elif site.role == "observed":
        distribution = unwrap(distribution)[0]
    return distribution.log_prob(jnp.zeros(shape, int if distribution.is_discrete else float))
