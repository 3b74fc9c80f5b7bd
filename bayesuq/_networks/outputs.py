"""What a module's outputs are: which layers give them, and whether they are probabilities."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var

_PRODUCTS = ("dot_general", "conv_general_dilated")


class _Source(NamedTuple):
    weights: frozenset[str] = frozenset()
    has_rows: bool = False


def last_weights(run: Callable[[list[Any], Any], Any], weights: dict[str, Any], x: Any) -> set[str]:
    """The weights that reach the outputs without passing through a later layer: every head's.

    Libraries list layers by name or as they were declared, which says nothing of their order.
    """
    program = jax.make_jaxpr(run)(list(weights.values()), x).jaxpr
    inputs = [*(_Source(frozenset([name])) for name in weights), _Source(has_rows=True)]
    return set().union(*(source.weights for source in _follow(program, inputs)))


def _follow(program: Any, inputs: Sequence[_Source]) -> list[_Source]:
    known = dict(zip(program.invars, inputs, strict=True))

    def read(variable: Any) -> _Source:
        return known.get(variable, _Source()) if isinstance(variable, Var) else _Source()

    for step in program.eqns:
        given = [read(variable) for variable in step.invars]
        if (inner := step.params.get("jaxpr")) is not None and step.primitive.name != "scan":
            found = _follow(getattr(inner, "jaxpr", inner), given)
        else:
            own = [source for source in given if source.weights and not source.has_rows]
            kept = own if own and step.primitive.name in _PRODUCTS else given
            names = frozenset().union(*(source.weights for source in kept))
            found = [_Source(names, any(source.has_rows for source in given))] * len(step.outvars)
        known.update(zip(step.outvars, found, strict=True))
    return [read(variable) for variable in program.outvars]


def gives_probabilities(run: Callable[[list[Any], Any], Any], weights: list[Any], x: Any) -> bool:
    """Whether the outputs stay between 0 and 1 even under wild weights, as logits would not."""
    compiled = jax.jit(run)
    for factor in (1, 7, -7):
        outputs = np.asarray(compiled([factor * array for array in weights], x))
        if not ((outputs >= 0) & (outputs <= 1)).all():
            return False
    return bool(outputs.any())  # A last layer may start at zero.
