"""Running a model again with some of its values replaced: statistics of the rows, or constants."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._jaxpr.graph import Step, Value, pair, trace
from bayesuq._jaxpr.origins import Origin
from bayesuq._jaxpr.rows import Flow, RowFlow
from bayesuq._jaxpr.walk import Domain, Evaluation

_FIXED, _ROWS, _LATENT = range(3)


class _Summaries(Domain[int]):
    """Finds the steps that collapse the rows of data, where no other size can show their axis."""

    def __init__(self, size: int) -> None:
        self.statistics: dict[Value, None] = {}
        self._size = size

    def constant(self, value: Value) -> int:
        return _LATENT if isinstance(value.constant, jax.core.Tracer) else _FIXED

    def join(self, first: int, second: int) -> int:
        return max(first, second)

    def step(self, step: Step, operands: list[int]) -> list[int]:
        return (self.through_call if step.name == "call" else self.apply)(step, operands)

    def apply(self, step: Step, operands: list[int]) -> list[int]:
        fact = max(operands, default=_FIXED)
        read = [v for v, own in zip(step.operands, operands, strict=True) if own == _ROWS]
        widest = max((math.prod(v.shape) for v in read if self._size in v.shape), default=0)
        if fact == _ROWS and all(
            self._size not in v.shape and math.prod(v.shape) * self._size <= 2 * widest
            for v in step.results
        ):
            self.statistics.update(dict.fromkeys(step.results))
            fact = _FIXED
        return [fact] * len(step.results)


def with_statistics_of(
    function: Callable[[Any], Any],
    training: Any,
    arguments: Any,
    latents: Collection[str],
    size: int = 0,
) -> Any:
    """`function(arguments)`, with each summary of the rows taken from `function(training)`.

    The two must differ in their number of rows and in nothing else; or both have `size` rows.
    A summary of one of the per-row `latents` is no statistic of the data, and is left alone.

    Raises:
        Misaligned: The operations change with the number of rows.
    """
    old, (new, shapes) = trace(function, training)[0], trace(function, arguments)
    pair(old, new)
    walk: RowFlow | _Summaries = _Summaries(size) if size else RowFlow(latents)
    if isinstance(walk, _Summaries):
        walk.through(old, [_ROWS if v.shape[:1] == (size,) else _FIXED for v in old.inputs])
    else:
        rows = Flow(frozenset({Origin("argument")}))
        walk.through(old, [rows if v.shape != v.twin.shape else Flow() for v in old.inputs])
    marked = {*walk.statistics, *(value.twin for value in walk.statistics)}
    held: dict[Value, Any] = {}

    def has_statistic(call: Step) -> bool:
        body = call.bodies[0]
        values = [*body.outputs, *(v for s in body.all_steps() for v in s.operands + s.results)]
        return not marked.isdisjoint(values)

    def kept(value: Value, array: Any) -> Any:
        return held.setdefault(value.twin, array) if value in marked else array

    # The compiler drops all else that is computed of the training rows.
    Evaluation(kept, has_statistic).through(old, jax.tree.leaves(training))
    leaves = Evaluation(held.get, has_statistic).arrays(new, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def with_constants(
    function: Callable[[Any], Any], arguments: Any, other: Callable[[Any], Any]
) -> Any:
    """`function(arguments)`, with `other(constant)` for each array that it holds, unless `None`."""
    graph, shapes = trace(function, arguments)
    arrays = {
        value
        for value in graph.constants()
        if not isinstance(value.constant, jax.core.Tracer)
        and jnp.issubdtype(value.aval.dtype, jnp.number)
    }
    replaced = {v: new for v in arrays if (new := other(np.asarray(v.constant))) is not None}

    def holds_one(call: Step) -> bool:
        return not replaced.keys().isdisjoint(call.bodies[0].constants())

    leaves = Evaluation(replaced.get, holds_one).arrays(graph, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
