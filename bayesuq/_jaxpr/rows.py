"""Following the rows through a model that was traced twice, on two numbers of rows.

An axis holds rows if its length differs between the traces, so no equality of sizes is taken for
meaning. A value's origins name the per-row arguments and latents whose own row it reads, and each
way in which it reads anything else of the rows:

| Kind | The value reads |
|---|---|
| `statistic` | A summary of the rows, which no longer has their axis |
| `opaque` | What NumPy or a callback made of them, which no trace shows |
| `process` | A factor of a matrix over pairs of rows |
| `position`, `length` | Where its row stands, or how many rows there are |
| `mixing`, `recursion`, `unknown` | Other rows: directly, in a loop, or who knows how |
| `tied` | A summary of a per-row latent |
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._jaxpr.graph import Step, Value
from bayesuq._jaxpr.origins import Origin, Origins, names
from bayesuq._jaxpr.primitives import indexed_axes, mixed_axes, rule_of
from bayesuq._jaxpr.tags import TAG
from bayesuq._jaxpr.walk import Domain

LATENT_TAG = "latent:"
STATISTIC, OPAQUE, PROCESS = Origin("statistic"), Origin("opaque"), Origin("process")
POSITION, _LENGTH = Origin("position"), Origin("length")
_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes", "length", "reps")
_KEEP_POSITIONS = "broadcast_in_dim convert_element_type copy reshape squeeze stage".split()  # noqa: SIM905


class Flow(NamedTuple):
    """What is known of one value.

    Attributes:
        own: For an index, whether it is its row's own position; an entry for each of its columns.
        constant: The value of all of its elements, or `"triangle"` for a triangular mask.
    """

    origins: Origins = frozenset()
    own: tuple[bool, ...] = ()
    constant: Any = None

    @property
    def spent(self) -> Origins:
        """Its origins, where it is used as a number and not to pick a row's own element."""
        return self.origins | {POSITION} if any(self.own) else self.origins


def row_axes(first: Sequence[int], second: Sequence[int]) -> list[int]:
    """The axes on which two shapes of one value differ."""
    return [axis for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b]


def _axes(value: Value) -> list[int]:
    return row_axes(value.shape, value.twin.shape)


def _union(flows: Iterable[Flow]) -> Origins:
    return frozenset().union(*(flow.spent for flow in flows))


def _mixed(origins: Origins, cause: Origin) -> Flow:
    """After rows have met, an argument is no longer read by its own row alone."""
    return Flow(
        frozenset(
            {cause, *(Origin("mixed", o.name) if o.kind == "argument" else o for o in origins)}
        )
    )


@dataclass
class RowFlow(Domain[Flow]):
    """Walks a graph that has been paired with its twin.

    Attributes:
        latents: The sites, tagged with `LATENT_TAG`, that grow with the rows.
        has_untraced_rows: Whether constants may have been computed from rows by NumPy.
        statistics: The values that summarise the rows, outside any loop or branch.
    """

    latents: Collection[str] = ()
    has_untraced_rows: bool = False
    statistics: dict[Value, None] = field(default_factory=dict)
    _depth: int = 0

    def constant(self, value: Value) -> Flow:
        if isinstance(value.constant, jax.core.Tracer) or _is_key(value.constant):
            return Flow()
        first, second, axes = (
            np.asarray(value.constant),
            np.asarray(value.twin.constant),
            _axes(value),
        )
        if first.size and second.size:
            level = first.flat[0]
            if (first == level).all() and (second == level).all():
                is_index = self.has_untraced_rows and first.ndim > 0 and first.dtype.kind == "i"
                return Flow(frozenset({OPAQUE} if is_index else ()), constant=level.item())
        if not axes and not np.allclose(first, second, rtol=1e-12, atol=0, equal_nan=True):
            return Flow(frozenset({_LENGTH}))
        if len(axes) == 2 and all(_is_diagonal(array) for array in (first, second)):
            return Flow(frozenset({} if first.flat[0] == second.flat[0] else {_LENGTH}))
        if self.has_untraced_rows and (axes or first.dtype.kind == "i"):
            return Flow(frozenset({OPAQUE}))
        if axes and all(np.array_equal(a.ravel(), np.arange(a.size)) for a in (first, second)):
            return Flow(own=(True,))
        return Flow(frozenset({POSITION} if axes else ()))

    def join(self, first: Flow, second: Flow) -> Flow:
        return Flow(first.spent | second.spent)

    def read(self, value: Value, fact: Flow) -> Flow:
        """A value without a row axis, whatever it was computed from, is a statistic of the rows."""
        if 0 in value.shape:  # As the value of a factor is.
            return Flow()
        origins = fact.spent
        if self._depth or _axes(value) or all(o in (STATISTIC, OPAQUE) for o in origins):
            return fact
        if latents := names(origins, "latent"):
            return Flow(origins | {Origin("tied", min(latents))})
        # A whole number may bound an index, and that must follow the rows at hand.
        if origins == {_LENGTH} and not jnp.issubdtype(value.aval.dtype, jnp.inexact):
            return fact
        self.statistics[value] = None
        return Flow(frozenset({STATISTIC}))

    def step(self, step: Step, operands: list[Flow]) -> list[Flow]:
        if step.twin is None:
            return [_unknown(step, operands)] * len(step.results)
        is_nested = step.name != "call"
        self._depth += is_nested
        results = super().step(step, operands)
        self._depth -= is_nested
        return results

    def through_scan(self, step: Step, operands: list[Flow]) -> list[Flow]:
        flows = [Flow(flow.spent) for flow in operands]
        if step.params["length"] != step.twin.params["length"]:
            # A carry that no row's value reaches counts the steps.
            alone = super().through_scan(step, flows)
            for index, flow in zip(step.span, alone, strict=False):
                counts = not any(o.kind in ("argument", "mixed", "latent") for o in flow.origins)
                causes = {Origin("recursion", "scan"), *[POSITION] * counts}
                flows[index] = Flow(flows[index].origins | causes)
        return [Flow(flow.spent) for flow in super().through_scan(step, flows)]

    def through_while(self, step: Step, operands: list[Flow]) -> list[Flow]:
        flows = [Flow(f.spent) if i in step.span else f for i, f in enumerate(operands)]
        return super().through_while(step, flows)

    def apply(self, step: Step, operands: list[Flow]) -> list[Flow]:
        return [self._result(step, operands)] * len(step.results)

    def _result(self, step: Step, flows: list[Flow]) -> Flow:
        kind, origins = rule_of(step).kind, _union(flows)
        operands, results = [*map(_axes, step.operands)], [*map(_axes, step.results)]
        if any(_differs(key, step.params, step.twin.params) for key in step.params):
            return _unknown(step, flows)
        if (
            step.name == TAG
            and (site := step.params["label"].removeprefix(LATENT_TAG)) in self.latents
        ):
            return Flow(frozenset({Origin("latent", site)}))
        if step.name == "iota":
            return Flow(own=(True,) if step.params["dimension"] in results[0] else ())
        if not (any(operands) or any(results)):
            return Flow(
                origins, constant=flows[0].constant if step.name in _KEEP_POSITIONS else None
            )
        if kind in ("callback", "random"):
            return Flow(origins | {OPAQUE} if kind == "callback" else origins)
        if max(map(len, results), default=0) > sum(map(len, operands)) and not _repeats(step):
            return Flow(origins | {POSITION})  # It is cut to the rows' length.
        is_lookup = kind in ("lookup", "update") and "dimension_numbers" in step.params
        if is_lookup and _picks_own_rows(step, operands, flows[1].own):
            return Flow(_union([flows[0], *flows[2:]]) | flows[1].origins)
        if (mixes := _mixes_rows(step, operands, results)) is None:
            return _unknown(step, flows)
        if not mixes:
            return _positions(step, flows) or Flow(origins)
        if kind == "factorisation":
            return Flow(origins | {PROCESS})
        if (kind == "product" and PROCESS in origins) or (
            is_lookup and results[0] and OPAQUE in flows[1].origins
        ):
            return Flow(origins)
        return _mixed(origins, Origin("mixing", step.name))


def _unknown(step: Step, flows: list[Flow]) -> Flow:
    return _mixed(_union(flows), Origin("unknown", step.params.get("name") or step.name))


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)


def _is_diagonal(matrix: np.ndarray) -> bool:
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] > 0
    return is_square and np.array_equal(matrix, matrix[0, 0] * np.eye(len(matrix)))


def _differs(key: str, first: Any, second: Any) -> bool:
    """Whether a number that is part of an operation, such as an exponent, follows the rows."""
    is_numbers = all(isinstance(leaf, int) for leaf in jax.tree.leaves(first[key]))
    return key not in _SIZES and is_numbers and first[key] != second[key]


def _repeats(step: Step) -> bool:
    """Whether it gains its rows by repeating one entry, so that all of them are alike."""
    if step.name == "tile":
        return all(step.operands[0].shape[axis] == 1 for axis in _axes(step.results[0]))
    return step.name == "broadcast_in_dim"


def _mixes_rows(step: Step, operands: list[list[int]], results: list[list[int]]) -> bool | None:
    if step.name == "reshape":  # It may leave each row's elements in one run of one axis.
        return len(operands[0]) != len(results[0]) or not all(
            each.params.get("dimensions") is None
            and math.prod(each.operands[0].shape[:old]) == math.prod(each.results[0].shape[:new])
            for each in (step, step.twin)
            for old, new in zip(operands[0], results[0], strict=True)
        )
    first, second = mixed_axes(step), mixed_axes(step.twin)
    if first is None or second is None:
        return None
    return any((a | b) & {*rows} for a, b, rows in zip(first, second, operands, strict=True))


def _picks_own_rows(step: Step, operands: list[list[int]], columns: tuple[bool, ...]) -> bool:
    """Whether a gather or scatter indexes the rows, and nothing else, by their own positions."""
    indexed, single = indexed_axes(step)
    own = {axis for axis, is_own in zip(indexed, columns, strict=False) if is_own}
    lengths = [step.operands[1].shape[axis] for axis in operands[1]]
    is_as_long = all([step.operands[0].shape[axis]] == lengths for axis in own)
    return bool(own) and is_as_long and own == set(operands[0]) and own <= set(single)


def _positions(step: Step, flows: list[Flow]) -> Flow | None:
    """Keeps track of `arange(rows)` on its way into an index or an identity matrix."""
    name, is_own = step.name, [flow.own == (True,) for flow in flows]
    plain = frozenset().union(*(flow.origins for flow in flows))
    if name in _KEEP_POSITIONS and (len(flows[0].own) <= 1 or name.startswith("conv")):
        return flows[0]
    if name == "add" and is_own[0] and flows[1].constant == 0:
        return flows[0]
    if name == "lt" and is_own[0] and flows[1].constant == 0:
        return Flow(plain, constant=False)
    if name in ("eq", "ne", "ge") and all(is_own):
        return Flow(plain | {POSITION}, (), "triangle") if name == "ge" else Flow(plain)
    if name == "select_n" and flows[0].constant is False:
        return flows[1]
    if name == "select_n" and flows[0].constant == "triangle" and PROCESS in plain:
        return Flow(_union(flows[1:]))
    if name == "concatenate":
        shape, axis = step.results[0].shape, step.params["dimension"]
        return Flow(plain, tuple(is_own)) if shape[axis:] == (len(flows),) else None
    return None
