"""The parts of which a log density takes a sum or a maximum, read from its jaxpr.

`logaddexp`, `logsumexp`, a mixture's `log_prob` and a discrete latent that is summed out all come
down to a maximum, or to a sum under a logarithm, that raises the density. Each operand may have a
peak that the others hide until one is almost on it. This is a guess at where to search: a value
that is wrongly taken for a part costs a climb, and changes no number.
"""

from collections.abc import Callable, Iterable
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives

from bayesuq._jaxpr.graph import Graph, Step, Value, trace
from bayesuq._jaxpr.primitives import rule_of
from bayesuq._jaxpr.tags import TAG
from bayesuq._jaxpr.walk import Evaluation


def _names(words: str) -> frozenset[str]:
    """The primitives' own names. One that JAX has dropped fails here, on import."""
    return frozenset(getattr(primitives, f"{word}_p").name for word in words.split())


_MOVES = {"stack", "split", "unstack", "tile", TAG} | _names(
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
    nested = trace(log_density, position)[0]
    flat = trace(lambda position: _Inlining().arrays(nested, [position]), position)[0]
    reading = _Reading(flat)
    chosen = reading.parts()
    if not chosen:
        return Parts([], reading.has_bump())
    values = _Inlining().arrays(Graph(flat.inputs, flat.steps, list(chosen)), [position])
    found = zip(values, chosen.values(), strict=True)
    return Parts([view(value) for value, views in found for view in views], True)


def _log(density: jax.Array) -> jax.Array:
    return jnp.log(jnp.where(density > 0, density, 1e-30))


# How to climb a part. In `a + softplus(b - a)`, the alternative to the one part is its trough.
_Views = tuple[Callable[[jax.Array], jax.Array], ...]
_UP, _DOWN, _LOGGED = (jnp.positive,), (jnp.negative,), (_log,)


class _Inlining(Evaluation):
    """Runs a program with the calls and scans that may hold parts opened up."""

    def __init__(self) -> None:
        super().__init__(lambda _, array: array, _may_hold_parts)

    def apply(self, step: Step, operands: list[Any]) -> list[Any]:
        if step.name == primitives.stop_gradient_p.name:
            return operands
        if step.name == "scan" and step.params["length"] and _may_hold_parts(step):
            return self._side_by_side(step, operands)
        return step.run(*operands)

    def _side_by_side(self, scan: Step, operands: list[Any]) -> list[Any]:
        """A scan's results, from a second run of all its steps at once, given each one's carry."""
        (start, stop), length = (scan.span.start, scan.span.stop), scan.params["length"]
        shared, first, rows = operands[:start], operands[start:stop], operands[stop:]

        def one(carry: list[Any], row: list[Any]) -> list[Any]:
            return self.arrays(scan.bodies[0], [*shared, *carry, *row])

        def record(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            return one(carry, row)[: len(first)], carry

        carries = jax.lax.scan(record, first, rows, length, scan.params["reverse"])[1]
        results = jax.vmap(one, axis_size=length)(carries, rows)
        last = 0 if scan.params["reverse"] else -1
        return [*(carried[last] for carried in results[: len(first)]), *results[len(first) :]]


def _may_hold_parts(step: Step) -> bool:
    """Not a solver or a callback, which only its own rule can differentiate."""
    inner = list(step.bodies[0].all_steps())
    if any(each.name == "while" or rule_of(each).kind == "callback" for each in inner):
        return False
    is_plain = step.equation.primitive is primitives.jit_p
    return is_plain or any(each.name in _MAY_CHOOSE for each in inner)


class _Reading:
    """The shape of each value in a flat graph, found forwards, and its roles, found backwards."""

    def __init__(self, graph: Graph) -> None:
        self._steps = graph.steps
        self._shapes = {graph.inputs[0]: _Shape.LINEAR}
        # The constants that the program itself makes negative. Data are taken to be positive.
        self._negative: set[Any] = set()
        for step in graph.steps:
            self._shapes.update(dict.fromkeys(step.results, self._shape_of_result(step)))
            if step.name in _KEEPS_SIGN and self._flips(step):
                self._negative.update(step.results)
        self._roles = {output: {_Role.RAISES} for output in self._varying(graph.outputs)}
        for step in reversed(graph.steps):
            for role in self._roles_of_result(step):
                for index, operand in enumerate(step.operands):
                    if self._shape(operand):
                        own = self._role_of_operand(step, index, role)
                        self._roles.setdefault(operand, set()).add(own)

    def parts(self) -> dict[Any, _Views]:
        """The values that are parts."""
        parts: dict[Any, _Views] = {}
        # What is computed from parts alone, as inside a `logaddexp`, has no peak of its own.
        covered: set[Any] = set()
        for step in self._steps:
            views = self._views_of_operands(step)
            for operand in step.operands if views else ():
                if self._shape(operand) == _Shape.PEAKED and operand not in covered:
                    parts[operand] = views
                    covered.add(operand)
            if covered.issuperset(self._varying(step.operands)):
                covered.update(step.results)
        return parts

    def has_bump(self) -> bool:
        """Absolute values are left out, since the stable forms of common likelihoods take them."""
        return any(
            _Role.UNKNOWN in self._roles_of_result(step)
            for step in self._steps
            if step.name in _FOLDS - {primitives.abs_p.name}
        )

    def _views_of_operands(self, step: Step) -> _Views:
        """Empty, unless the step chooses among its operands or adds them up as densities."""
        name, roles = step.name, self._roles_of_result(step)
        all_vary = len(self._varying(step.operands)) == len(step.operands)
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

    def _role_of_operand(self, step: Step, index: int, role: _Role) -> _Role:
        name = step.name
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
        is_scaled = name in _PRODUCTS and len(self._varying(step.operands)) == 1
        if is_subtracted or name == primitives.neg_p.name or (is_scaled and not is_denominator):
            flips = is_subtracted or self._flips(step)
            return _OPPOSITE.get(role, _Role.UNKNOWN) if flips else role
        return _Role.UNKNOWN

    def _shape_of_result(self, step: Step) -> _Shape:
        name, shapes = step.name, list(map(self._shape, step.operands))
        most, count = max(shapes, default=_Shape.CONSTANT), sum(map(bool, shapes))
        is_quotient = name == primitives.div_p.name and shapes[1]
        if not most or name in _MOVES or (name in _LINEAR and most == _Shape.LINEAR):
            return most
        if count > 1 or name in _FOLDS or step.bodies:
            return _Shape.PEAKED
        return (
            most if name in _LINEAR | _PRODUCTS and not is_quotient else max(most, _Shape.MONOTONE)
        )

    def _flips(self, step: Step) -> bool:
        """Whether a negation and the negative constants among the operands change the sign."""
        count = sum(
            _is_negative_number(value) or (value in self._negative and not self._shape(value))
            for value in step.operands
        )
        return (count + (step.name == primitives.neg_p.name)) % 2 == 1

    def _shape(self, value: Value) -> _Shape:
        return self._shapes.get(value, _Shape.CONSTANT)

    def _varying(self, values: Iterable[Any]) -> list[Any]:
        return [value for value in values if self._shape(value)]

    def _roles_of_result(self, step: Step) -> set[_Role]:
        return set().union(*(self._roles.get(result, ()) for result in step.results))


def _is_negative_number(value: Value) -> bool:
    is_known = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return (
        is_known
        and not value.shape
        and jnp.issubdtype(value.aval.dtype, jnp.number)
        and bool(np.asarray(value.constant) < 0)
    )
