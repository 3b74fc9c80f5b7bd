"""Following the rows through a model that was traced twice, on two numbers of rows.

An axis holds rows if its length differs between the traces, so no equality of sizes is taken for
meaning. A value's origins name the per-row arguments and latents whose own row it reads, and each
way in which it reads anything else of the rows:

| Kind | The value reads |
|---|---|
| `statistic` | A summary of the rows, which no longer has their axis |
| `opaque` | What NumPy or a callback made of them, which no trace shows |
| `process` | The Cholesky factor of a matrix over pairs of rows |
| `position`, `length` | Where its row stands, or how many rows there are |
| `mixing`, `recursion`, `unknown` | Other rows: directly, in a loop, or who knows how |
| `tied` | A summary of a per-row latent |
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from bayesuq._jaxpr.operations import scan_carry
from bayesuq._jaxpr.origins import Origin, Origins, called, names
from bayesuq._jaxpr.primitives import keeps_rows_apart, mixed_axes, picks_own_rows

LATENT_TAG = "latent:"
STATISTIC, OPAQUE, PROCESS = Origin("statistic"), Origin("opaque"), Origin("process")
_POSITION, _LENGTH = Origin("position"), Origin("length")
_SIZES = ("shape", "new_sizes", "limit_indices", "slice_sizes", "length")
# Each element that these give is as random as any other, wherever it stands.
_RANDOM = ("random_bits", "random_split", "random_fold_in", "random_wrap", "random_unwrap")
_KEEP_POSITIONS = (
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "reshape",
    "squeeze",
    "stage",
)

Pair = tuple[Any, Any]
Place = tuple[int, ...]


class Misaligned(Exception):
    """The two traces do not hold the same operations."""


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
        return self.origins | {_POSITION} if any(self.own) else self.origins


def row_axes(first: Sequence[int], second: Sequence[int]) -> list[int]:
    """The axes on which two shapes of one value differ."""
    if len(first) != len(second):
        raise Misaligned
    return [axis for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b]


def _axes(atoms: Pair) -> list[int]:
    return row_axes(*(getattr(atom.aval, "shape", ()) for atom in atoms))


def _union(flows: Iterable[Flow]) -> Origins:
    return frozenset().union(*(flow.spent for flow in flows))


def _mixed(origins: Origins, cause: Origin) -> Origins:
    """After rows have met, an argument is no longer read by its own row alone."""
    return frozenset(
        {cause, *(Origin("mixed", o.name) if o.kind == "argument" else o for o in origins)}
    )


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, in any version of JAX."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def _zipped(first: Sequence[Any], second: Sequence[Any]) -> list[Pair]:
    if len(first) != len(second):
        raise Misaligned
    return list(zip(first, second, strict=True))


@dataclass
class RowFlow:
    """Walks two traces in step.

    Attributes:
        latents: The sites, tagged with `LATENT_TAG`, that grow with the rows.
        has_untraced_rows: Whether constants may have been computed from rows by NumPy.
        statistics: The shape of each statistic, by where it is read: the indices of the calls
            that lead there, of the equation (past the last, for a result) and of the operand.
    """

    latents: Collection[str] = ()
    has_untraced_rows: bool = False
    statistics: dict[Place, tuple[int, ...]] = field(default_factory=dict)

    def through(self, programs: Pair, inputs: Sequence[Flow], place: Place | None) -> list[Flow]:
        """The flows of the results. `place` is `None` inside a loop or a branch."""
        (first, first_constants), (second, second_constants) = map(opened, programs)
        known = dict(_zipped(first.invars, inputs))
        constants = _zipped(first_constants, second_constants)
        known.update(zip(first.constvars, map(self._constant, constants), strict=False))

        def read(atoms: Pair, *where: int) -> Flow:
            if isinstance(atoms[0], core.Literal) != isinstance(atoms[1], core.Literal):
                raise Misaligned
            is_literal = isinstance(atoms[0], core.Literal)
            flow = self._constant((atoms[0].val, atoms[1].val)) if is_literal else known[atoms[0]]
            if place is None or _axes(atoms):
                return flow
            return self._summary(flow, atoms[0].aval, (*place, *where))

        for index, equations in enumerate(_zipped(first.eqns, second.eqns)):
            if equations[0].primitive is not equations[1].primitive:
                raise Misaligned
            operands = _zipped(equations[0].invars, equations[1].invars)
            flows = [read(atoms, index, number) for number, atoms in enumerate(operands)]
            results = self._apply(equations, flows, None if place is None else (*place, index))
            known.update(_zipped(equations[0].outvars, results))
        outputs = enumerate(_zipped(first.outvars, second.outvars))
        return [read(atoms, len(first.eqns), number) for number, atoms in outputs]

    def _constant(self, values: Pair) -> Flow:
        if isinstance(values[0], jax.core.Tracer) or _is_key(values[0]):
            return Flow()
        first, second = map(np.asarray, values)
        axes = row_axes(first.shape, second.shape)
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
        return Flow(frozenset({_POSITION} if axes else ()))

    def _summary(self, flow: Flow, aval: Any, place: Place) -> Flow:
        """A value without a row axis, whatever it was computed from, is a statistic of the rows."""
        origins = flow.spent
        if all(origin.kind in ("statistic", "opaque") for origin in origins):
            return flow
        if latents := names(origins, "latent"):
            return Flow(origins | {Origin("tied", min(latents))})
        # A whole number may bound an index, and that must follow the rows at hand.
        if origins == {_LENGTH} and not jnp.issubdtype(aval.dtype, jnp.inexact):
            return flow
        self.statistics[place] = aval.shape
        return Flow(frozenset({STATISTIC}))

    def _apply(self, equations: Pair, flows: list[Flow], place: Place | None) -> list[Flow]:
        first, second = equations
        operation = first.primitive.name
        try:
            if (body := called(first)) is not None:
                return self.through((body, called(second)), flows, place)
            if operation == "call_hi_primitive":
                return self.through((_expanded(first), _expanded(second)), flows, None)
            if operation in ("scan", "while", "cond", "custom_linear_solve"):
                return getattr(self, f"_{operation}")(equations, flows)
            result = self._operation(equations, flows)
        except Misaligned:
            result = Flow(_mixed(_union(flows), Origin("unknown", operation)))
        return [result] * len(first.outvars)

    def _operation(self, equations: Pair, flows: list[Flow]) -> Flow:
        first, second = equations
        operation, origins = first.primitive.name, _union(flows)
        operands = [_axes(atoms) for atoms in zip(first.invars, second.invars, strict=True)]
        results = [_axes(atoms) for atoms in _zipped(first.outvars, second.outvars)]
        if any(_differs(key, first.params, second.params) for key in first.params):
            raise Misaligned
        if operation == "name":
            site = first.params["name"].removeprefix(LATENT_TAG)
            if site in self.latents:
                return Flow(frozenset({Origin("latent", site)}))
        if operation == "iota":
            return Flow(own=(True,) if first.params["dimension"] in results[0] else ())
        if not (any(operands) or any(results)):
            kept = operation in _KEEP_POSITIONS
            return Flow(origins, constant=flows[0].constant if kept else None)
        if operation.endswith("callback"):
            return Flow(origins | {OPAQUE})
        if operation in _RANDOM:
            return Flow(origins)
        is_cut_to_length = max(map(len, results), default=0) > sum(map(len, operands))
        if is_cut_to_length and operation != "broadcast_in_dim":
            return Flow(origins | {_POSITION})
        is_lookup = operation.startswith(("gather", "scatter"))
        if is_lookup and picks_own_rows(first, operands, flows[1].own):
            return Flow(_union([flows[0], *flows[2:]]) | flows[1].origins)
        if operation == "reshape":
            mixes = not keeps_rows_apart(equations, operands[0], results[0])
        else:
            mixes = _mixes_rows(equations, operands)
        if not mixes:
            return _positions(first, flows) or Flow(origins)
        if operation == "cholesky":
            return Flow(origins | {PROCESS})
        is_factor_product = operation == "dot_general" and PROCESS in origins
        if is_factor_product or (is_lookup and results[0] and OPAQUE in flows[1].origins):
            return Flow(origins)
        return Flow(_mixed(origins, Origin("mixing", operation)))

    def _settled(self, bodies: Pair, flows: list[Flow], carried: range) -> list[Flow]:
        """The results of a loop's body, once its carry has gathered all that can reach it."""
        flows = [Flow(f.spent) if i in carried else f for i, f in enumerate(flows)]
        while True:
            results = self.through(bodies, flows, None)
            grown = list(flows)
            for index, result in zip(carried, results, strict=False):
                grown[index] = Flow(flows[index].origins | result.spent)
            if all(grown[index] == flows[index] for index in carried):
                return grown[carried.start : carried.stop] + results[len(carried) :]
            flows = grown

    def _scan(self, equations: Pair, flows: list[Flow]) -> list[Flow]:
        first, second = equations
        bodies = (first.params["jaxpr"], second.params["jaxpr"])
        carried = range(len(flows))[scan_carry(first)]
        flows = [Flow(flow.spent) for flow in flows]
        if first.params["length"] != second.params["length"]:
            for index in carried:
                flows[index] = Flow(flows[index].origins | {Origin("recursion", "scan")})
        return [Flow(flow.spent) for flow in self._settled(bodies, flows, carried)]

    def _while(self, equations: Pair, flows: list[Flow]) -> list[Flow]:
        params = [equation.params for equation in equations]
        tested, fixed = params[0]["cond_nconsts"], params[0]["body_nconsts"]
        bodies = (params[0]["body_jaxpr"], params[1]["body_jaxpr"])
        carry = self._settled(bodies, flows[tested:], range(fixed, len(flows) - tested))
        tests = (params[0]["cond_jaxpr"], params[1]["cond_jaxpr"])
        stop = _union(self.through(tests, flows[:tested] + carry, None))
        return [Flow(flow.spent | stop) for flow in carry]

    def _cond(self, equations: Pair, flows: list[Flow]) -> list[Flow]:
        branches = _zipped(*(equation.params["branches"] for equation in equations))
        results = [self.through(pair, flows[1:], None) for pair in branches]
        return [Flow(_union([flows[0], *each])) for each in zip(*results, strict=True)]

    def _custom_linear_solve(self, equations: Pair, flows: list[Flow]) -> list[Flow]:
        lengths = equations[0].params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        inputs = flows[start : start + lengths.solve] + flows[sum(lengths) :]
        first, second = (equation.params["jaxprs"].solve for equation in equations)
        return self.through((first, second), inputs, None)


def _expanded(equation: Any) -> Any:
    """The plain operations behind a high-level one, such as `searchsorted` or `einsum`."""
    function = partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(function)(*(atom.aval for atom in equation.invars))


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)


def _is_diagonal(matrix: np.ndarray) -> bool:
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] > 0
    return is_square and np.array_equal(matrix, matrix[0, 0] * np.eye(len(matrix)))


def _differs(key: str, first: Any, second: Any) -> bool:
    """Whether a number that is part of an operation, such as an exponent, follows the rows."""
    is_numbers = all(isinstance(leaf, int) for leaf in jax.tree.leaves(first[key]))
    return key not in _SIZES and is_numbers and first[key] != second[key]


def _mixes_rows(equations: Pair, operands: list[list[int]]) -> bool:
    first, second = map(mixed_axes, equations)
    if first is None or second is None:
        raise Misaligned
    return any({*a, *b} & {*rows} for a, b, rows in zip(first, second, operands, strict=True))


def _positions(equation: Any, flows: list[Flow]) -> Flow | None:
    """Keeps track of `arange(rows)` on its way into an index or an identity matrix."""
    operation = equation.primitive.name
    is_own = [flow.own == (True,) for flow in flows]
    plain = frozenset().union(*(flow.origins for flow in flows))
    if operation in _KEEP_POSITIONS and (len(flows[0].own) <= 1 or operation.startswith("conv")):
        return flows[0]
    if operation == "add" and is_own[0] and flows[1].constant == 0:
        return flows[0]
    if operation == "lt" and is_own[0] and flows[1].constant == 0:
        return Flow(plain, constant=False)
    if operation in ("eq", "ne", "ge") and all(is_own):
        return Flow(plain | {_POSITION}, (), "triangle") if operation == "ge" else Flow(plain)
    if operation == "select_n" and flows[0].constant is False:
        return flows[1]
    if operation == "select_n" and flows[0].constant == "triangle" and PROCESS in plain:
        return Flow(_union(flows[1:]))
    if operation == "concatenate":
        shape, axis = equation.outvars[0].aval.shape, equation.params["dimension"]
        return Flow(plain, tuple(is_own)) if shape[axis:] == (len(flows),) else None
    return None
