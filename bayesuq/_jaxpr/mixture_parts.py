"""The parts of which a log density takes a sum or a maximum, read from its jaxpr.

`logaddexp`, `logsumexp`, a mixture's `log_prob` and a discrete latent that is summed out all come
down to a maximum, or to a sum under a logarithm, that raises the density. Each operand may have a
peak that the others hide until one is almost on it. This is a guess at where to search: a value
that is wrongly taken for a part costs a climb, and changes no number.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params, primitives

from bayesuq._jaxpr.operations import scan_carry
from bayesuq._jaxpr.origins import called


def _names(words: str) -> frozenset[str]:
    """The primitives' own names. One that JAX has dropped fails here, on import."""
    return frozenset(getattr(primitives, f"{word}_p").name for word in words.split())


_MOVES = {"stack", "split", "unstack", "tile"} | _names(
    "broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice "
    "gather name pad reshape rev scatter select_n slice squeeze stop_gradient transpose"
)
_SUMS = _names("add add_jaxvals cumsum reduce_sum scatter_add")
_PRODUCTS = _names("div dot_general mul reduce_prod")
_MAXIMA = _names("cumlogsumexp cummax max reduce_max")
_MINIMA = _names("cummin min reduce_min")
_COMPARISONS = _names("ge gt le lt")
_LOGARITHMS = _names("log log1p")
_EXPONENTIALS = _names("exp exp2")
_FOLDS = _names("abs cos integer_pow pow sin square")
_KEEPS_SIGN = _MOVES | _PRODUCTS | _names("neg")
_LINEAR = _MOVES | _SUMS | _names("neg sub")
_MAY_CHOOSE = _MAXIMA | _MINIMA | _LOGARITHMS | _names("logistic select_n")


class Parts(NamedTuple):
    """What a density's structure says of modes that are hard to come upon.

    Attributes:
        values: Arrays, each element of which may peak at a mode.
        is_intricate: Whether there are any, or a peaked value goes through more than logarithms
            and sums, as a bump in a mean does.
    """

    values: list[jax.Array]
    is_intricate: bool


class _Shape(IntEnum):
    """How a value varies with the position."""

    CONSTANT = 0
    LINEAR = 1
    MONOTONE = 2
    PEAKED = 3


class _Role(Enum):
    """What a value is to the log density, along one path."""

    RAISES = auto()
    LOWERS = auto()
    UNDER_LOG = auto()
    SUMMED_UNDER_LOG = auto()
    UNKNOWN = auto()


_OPPOSITE = {_Role.RAISES: _Role.LOWERS, _Role.LOWERS: _Role.RAISES}


def mixture_parts(log_density: Callable[[jax.Array], jax.Array], position: jax.Array) -> Parts:
    """The parts at `position`. It may be traced and differentiated."""
    nested = jax.make_jaxpr(log_density)(position)
    flat = jax.make_jaxpr(lambda position: _inline(nested, [position]))(position)
    reading = _Reading(flat.jaxpr)
    chosen = reading.parts()
    if not chosen:
        return Parts([], reading.has_bump())
    found = zip(_inline(flat, [position], chosen), chosen.values(), strict=True)
    return Parts([view(value) for value, views in found for view in views], True)


def _log(density: jax.Array) -> jax.Array:
    return jnp.log(jnp.where(density > 0, density, 1e-30))


# How to climb a part. In `a + softplus(b - a)`, the alternative to the one part is its trough.
_Views = tuple[Callable[[jax.Array], jax.Array], ...]
_UP, _DOWN, _LOGGED = (jnp.positive,), (jnp.negative,), (_log,)


def _inline(program: Any, inputs: Sequence[Any], outputs: Iterable[Any] = ()) -> list[Any]:
    """Run a jaxpr with the calls and scans that may hold parts opened up."""
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, [read(atom) for atom in equation.invars]
        if primitive is primitives.stop_gradient_p:
            results = operands
        elif primitive is primitives.scan_p and _may_hold_parts(equation):
            results = _steps_side_by_side(equation, operands)
        elif (body := called(equation)) is not None and _may_hold_parts(equation):
            results = _inline(body, operands)
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in outputs or jaxpr.outvars]


def _operations_in(equation: Any) -> Iterator[str]:
    yield equation.primitive.name
    for body in jaxprs_in_params(equation.params):
        for inner in body.eqns:
            yield from _operations_in(inner)


def _may_hold_parts(equation: Any) -> bool:
    """Not a solver or a callback, which only its own rule can differentiate."""
    names = set(_operations_in(equation))
    if any(name == primitives.while_p.name or name.endswith("callback") for name in names):
        return False
    return equation.primitive is primitives.jit_p or bool(names & _MAY_CHOOSE)


def _steps_side_by_side(equation: Any, operands: list[Any]) -> list[Any]:
    """A scan's results, from a second run of all its steps at once, given each one's carry."""
    body, span, params = equation.params["jaxpr"], scan_carry(equation), equation.params
    shared, first, rows = operands[: span.start], operands[span], operands[span.stop :]
    if not params["length"]:
        return primitives.scan_p.bind(*operands, **params)

    def step(carry: list[Any], row: list[Any]) -> list[Any]:
        return _inline(body, [*shared, *carry, *row])

    def record(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        return step(carry, row)[: len(first)], carry

    carries = jax.lax.scan(record, first, rows, params["length"], params["reverse"])[1]
    results = jax.vmap(step, axis_size=params["length"])(carries, rows)
    last = 0 if params["reverse"] else -1
    return [*(carried[last] for carried in results[: len(first)]), *results[len(first) :]]


class _Reading:
    """The shape of each value in a flat jaxpr, found forwards, and its roles, found backwards."""

    def __init__(self, jaxpr: Any) -> None:
        self._equations = jaxpr.eqns
        self._shapes = {jaxpr.invars[0]: _Shape.LINEAR}
        # The constants that the program itself makes negative. Data are taken to be positive.
        self._negative: set[Any] = set()
        for equation in jaxpr.eqns:
            self._shapes.update(dict.fromkeys(equation.outvars, self._shape_of_result(equation)))
            if equation.primitive.name in _KEEPS_SIGN and self._flips(equation):
                self._negative.update(equation.outvars)
        self._roles = {output: {_Role.RAISES} for output in self._varying(jaxpr.outvars)}
        for equation in reversed(jaxpr.eqns):
            for role in self._roles_of_result(equation):
                for index, operand in enumerate(equation.invars):
                    if self._shape(operand):
                        own = self._role_of_operand(equation, index, role)
                        self._roles.setdefault(operand, set()).add(own)

    def parts(self) -> dict[Any, _Views]:
        """The variables that are parts."""
        parts: dict[Any, _Views] = {}
        # What is computed from parts alone, as inside a `logaddexp`, has no peak of its own.
        covered: set[Any] = set()
        for equation in self._equations:
            views = self._views_of_operands(equation)
            for operand in equation.invars if views else ():
                if self._shape(operand) == _Shape.PEAKED and operand not in covered:
                    parts[operand] = views
                    covered.add(operand)
            if covered.issuperset(self._varying(equation.invars)):
                covered.update(equation.outvars)
        return parts

    def has_bump(self) -> bool:
        """Absolute values are left out, since the stable forms of common likelihoods take them."""
        return any(
            _Role.UNKNOWN in self._roles_of_result(equation)
            for equation in self._equations
            if equation.primitive.name in _FOLDS - {primitives.abs_p.name}
        )

    def _views_of_operands(self, equation: Any) -> _Views:
        """Empty, unless the equation chooses among its operands or adds them up as densities."""
        name, roles = equation.primitive.name, self._roles_of_result(equation)
        all_vary = len(self._varying(equation.invars)) == len(equation.invars)
        is_sum = name in _SUMS or name == primitives.dot_general_p.name
        # Under a logarithm, a maximum with a constant is only a floor.
        if _Role.UNDER_LOG in roles and (is_sum or (name in _MAXIMA and all_vary)):
            return _LOGGED
        if name in _MAXIMA and _Role.RAISES in roles:
            return _UP if all_vary else _UP + _DOWN
        if name in _MINIMA and _Role.LOWERS in roles:
            return _DOWN if all_vary else _UP + _DOWN
        is_choice = (
            (name in _EXPONENTIALS and roles & {_Role.SUMMED_UNDER_LOG, _Role.RAISES})
            # Minus the log of a sigmoid is a softplus.
            or (name == primitives.logistic_p.name and _Role.LOWERS in roles)
            or (name in _COMPARISONS and _Role.RAISES in roles and all_vary)
        )
        return _UP + _DOWN if is_choice else ()

    def _role_of_operand(self, equation: Any, index: int, role: _Role) -> _Role:
        name = equation.primitive.name
        is_density = role in (_Role.UNDER_LOG, _Role.SUMMED_UNDER_LOG)
        is_denominator = name == primitives.div_p.name and index == 1
        is_subtracted = name == primitives.sub_p.name and index == 1
        is_concave = name in (_MAXIMA if role == _Role.LOWERS else _MINIMA)
        if name in _MOVES or name == primitives.sqrt_p.name:
            return role
        if name in _MAXIMA | _MINIMA and (is_density or not is_concave):
            return role
        if name in _SUMS or (name == primitives.sub_p.name and not is_subtracted):
            return _Role.SUMMED_UNDER_LOG if is_density else role
        if is_density and name in _PRODUCTS and not is_denominator:
            return _Role.SUMMED_UNDER_LOG if name == primitives.dot_general_p.name else role
        if is_density and name == primitives.abs_p.name:
            return role
        if name in _EXPONENTIALS and role != _Role.LOWERS:
            return _Role.RAISES if is_density else role
        if name in _LOGARITHMS and role == _Role.RAISES:
            return _Role.UNDER_LOG if name == primitives.log_p.name else _Role.SUMMED_UNDER_LOG
        if name in _LOGARITHMS and role == _Role.LOWERS:
            return role
        is_scaled = name in _PRODUCTS and len(self._varying(equation.invars)) == 1
        if is_subtracted or name == primitives.neg_p.name or (is_scaled and not is_denominator):
            flips = is_subtracted or self._flips(equation)
            return _OPPOSITE.get(role, _Role.UNKNOWN) if flips else role
        return _Role.UNKNOWN

    def _shape_of_result(self, equation: Any) -> _Shape:
        name, shapes = equation.primitive.name, list(map(self._shape, equation.invars))
        most, count = max(shapes, default=_Shape.CONSTANT), sum(map(bool, shapes))
        is_quotient = name == primitives.div_p.name and shapes[1]
        if not most or name in _MOVES or (name in _LINEAR and most == _Shape.LINEAR):
            return most
        if count > 1 or name in _FOLDS or any(jaxprs_in_params(equation.params)):
            return _Shape.PEAKED
        return (
            most if name in _LINEAR | _PRODUCTS and not is_quotient else max(most, _Shape.MONOTONE)
        )

    def _flips(self, equation: Any) -> bool:
        """Whether a negation and the negative constants among the operands change the sign."""
        count = sum(
            bool(jnp.ndim(atom.val) == 0 and atom.val < 0)
            if isinstance(atom, Literal)
            else atom in self._negative and not self._shape(atom)
            for atom in equation.invars
        )
        return (count + (equation.primitive is primitives.neg_p)) % 2 == 1

    def _shape(self, atom: Any) -> _Shape:
        is_literal = isinstance(atom, Literal)
        return _Shape.CONSTANT if is_literal else self._shapes.get(atom, _Shape.CONSTANT)

    def _varying(self, atoms: Iterable[Any]) -> list[Any]:
        return [atom for atom in atoms if self._shape(atom)]

    def _roles_of_result(self, equation: Any) -> set[_Role]:
        return set().union(*(self._roles.get(result, ()) for result in equation.outvars))
