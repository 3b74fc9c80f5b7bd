"""What a module's outputs are: which layers give them, and whether they are probabilities."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesuq._jaxpr.graph import Step, Value, trace
from bayesuq._jaxpr.primitives import rule_of
from bayesuq._jaxpr.walk import Domain


class _Source(NamedTuple):
    weights: frozenset[str] = frozenset()
    has_rows: bool = False


def last_weights(run: Callable[[list[Any], Any], Any], weights: dict[str, Any], x: Any) -> set[str]:
    """The weights that reach the outputs without passing through a later layer: every head's.

    Libraries list layers by name or as they were declared, which says nothing of their order.
    """
    graph = trace(run, list(weights.values()), x)[0]
    inputs = [
        *(_Source(frozenset([name])) for name in weights),
        *[_Source(has_rows=True)] * len(jax.tree.leaves(x)),
    ]
    return set().union(*(source.weights for source in _LastLayer().through(graph, inputs)))


class _LastLayer(Domain[_Source]):
    def constant(self, value: Value) -> _Source:
        return _Source()

    def join(self, first: _Source, second: _Source) -> _Source:
        return _Source(first.weights | second.weights, first.has_rows or second.has_rows)

    def apply(self, step: Step, operands: list[_Source]) -> list[_Source]:
        merged = reduce(self.join, operands, _Source())
        own = [source.weights for source in operands if source.weights and not source.has_rows]
        if own and rule_of(step).kind == "product":
            merged = merged._replace(weights=frozenset().union(*own))
        return [merged] * len(step.results)


def gives_probabilities(run: Callable[[list[Any], Any], Any], weights: list[Any], x: Any) -> bool:
    """Whether the outputs stay between 0 and 1 even under wild weights, as logits would not."""
    compiled = jax.jit(run)
    for factor in (1, 7, -7):
        outputs = np.asarray(compiled([factor * array for array in weights], x))
        if not ((outputs >= 0) & (outputs <= 1)).all():
            return False
    return bool(outputs.any())  # A last layer may start at zero.
