"""Which elements of its inputs each element of a traced program is computed from.

Inputs' elements are numbered, in one or more ways. Every array gets a *span*, (channels, *shape):
for each numbering, minus the least number that an element reads and then the greatest; and last,
how freely it varies. All are minus infinity for a constant, so that the span of a result is the
maximum of its operands'. Spans follow the indices that the data hold, so they are traced code.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._jaxpr.graph import Step, Value, trace
from bayesuq._jaxpr.primitives import indexed_axes, mixed_axes, rule_of
from bayesuq._jaxpr.walk import Domain

# An index that is data picks what it picks now. One that is free may pick anything.
CONSTANT, DATA, FREE = -np.inf, 0.0, 1.0


class Tracked(NamedTuple):
    """An array and its span."""

    array: Any
    span: Any


def tracked(array: Any, numberings: Sequence[Any], freedom: float) -> Tracked:
    """Each numbering broadcasts to the array, or is `None` if it has no number there."""
    ends = [end for n in numberings for end in ((-np.inf,) * 2 if n is None else (-n, n))]
    parts = [jnp.broadcast_to(jnp.asarray(part, float), jnp.shape(array)) for part in ends]
    return Tracked(array, jnp.stack([*parts, jnp.full(jnp.shape(array), freedom, float)]))


def follow_elements(function: Callable[..., Any], *inputs: Any) -> Any:
    """The span of each array in `function(*arrays)`, for pytrees of `Tracked`, while tracing."""
    leaves, structure = jax.tree.flatten(inputs, lambda node: isinstance(node, Tracked))
    graph, shapes = trace(function, *jax.tree.unflatten(structure, [leaf.array for leaf in leaves]))
    found = Elements(len(leaves[0].span) // 2).through(graph, leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), [each.span for each in found])


class Elements(Domain[Tracked]):
    """Runs the program beside its spans, so loops and branches are followed as they go."""

    def __init__(self, num_numberings: int) -> None:
        self._blank = [None] * num_numberings

    def constant(self, value: Value) -> Tracked:
        return tracked(value.constant, self._blank, CONSTANT)

    def join(self, first: Tracked, second: Tracked) -> Tracked:
        """`second` may lack trailing axes, as the test of a vectorised loop does."""
        spare = range(second.span.ndim, first.span.ndim)
        return Tracked(first.array, jnp.maximum(first.span, jnp.expand_dims(second.span, spare)))

    def apply(self, step: Step, operands: list[Tracked]) -> list[Tracked]:
        arrays, spans = [each.array for each in operands], [each.span for each in operands]
        results, kind = step.run(*arrays), rule_of(step).kind
        if not operands:
            return [tracked(result, self._blank, CONSTANT) for result in results]
        if kind == "moves":
            found = jax.vmap(step.run)(*spans)
        elif kind in ("lookup", "update"):
            move = _by_start if step.name.startswith("dynamic") else _by_index
            found = [move(step, arrays, spans)]
        else:
            found = [_spread(_merged(step, arrays, spans, r.shape), r.shape) for r in results]
        return [*map(Tracked, results, found)]

    def through_scan(self, step: Step, operands: list[Tracked]) -> list[Tracked]:
        def one(carry: list[Tracked], sliced: list[Tracked]) -> Any:
            results = self.through(step.bodies[0], [*operands[: step.span.start], *carry, *sliced])
            return results[: len(carry)], results[len(carry) :]

        def swapped(arrays: list[Tracked]) -> list[Tracked]:
            return [Tracked(array, span.swapaxes(0, 1)) for array, span in arrays]

        start, steps = operands[step.span.start : step.span.stop], operands[step.span.stop :]
        length, reverse = step.params["length"], step.params["reverse"]
        last, stacked = jax.lax.scan(one, start, swapped(steps), length, reverse)
        return last + swapped(stacked)

    def through_while(self, step: Step, operands: list[Tracked]) -> list[Tracked]:
        """Its length may change with its inputs, so it runs until the spans are at rest."""
        (test, body), tested = step.bodies, step.params["cond_nconsts"]
        # No index that the loop changes is known.
        start = [Tracked(a, span.at[-1].set(FREE)) for a, span in operands[step.span.start :]]

        def grow(state: Any) -> Any:
            carry = [Tracked(old.array, span) for old, span in zip(start, state[0], strict=True)]
            stop = self.through(test, operands[:tested] + carry)[0]
            results = self.through(body, operands[tested : step.span.start] + carry)
            spans = [
                self.join(self.join(*two), stop).span for two in zip(carry, results, strict=True)
            ]
            return spans, jnp.array([*map(jnp.array_equal, spans, state[0])]).all()

        first = [each.span for each in start], jnp.array(False)
        spans = jax.lax.while_loop(lambda state: ~state[1], grow, first)[0]
        return [*map(Tracked, step.run(*(each.array for each in operands)), spans)]

    def through_cond(self, step: Step, operands: list[Tracked]) -> list[Tracked]:
        arrays = step.run(*(each.array for each in operands))
        branches = [self.through(body, operands[1:]) for body in step.bodies]
        return [
            Tracked(array, reduce(self.join, [*each, operands[0]]).span)
            for array, each in zip(arrays, zip(*branches, strict=True), strict=True)
        ]


def _over(span: Any, axes: Iterable[int] | None = None, *, keepdims: bool = False) -> jax.Array:
    axes = range(span.ndim - 1) if axes is None else axes
    return jnp.max(span, [axis + 1 for axis in axes], keepdims=keepdims, initial=-np.inf)


def _union(spans: Iterable[Any]) -> jax.Array:
    return reduce(jax.vmap(jnp.maximum), spans)


def _spread(span: Any, shape: tuple[int, ...]) -> jax.Array:
    return jax.vmap(lambda channel: jnp.broadcast_to(channel, shape))(span)


def _merged(step: Step, arrays: list[Any], spans: list[Any], shape: tuple[int, ...]) -> jax.Array:
    """The span of a result of this shape, in a shape that broadcasts to it."""
    kind, mixed = rule_of(step).kind, mixed_axes(step)
    if kind == "elementwise":
        spans = [_spread(span, shape) for span in spans]
        whole, is_fixed = _union(spans), [span[-1] == CONSTANT for span in spans]
        if step.name == "select_n":
            return jnp.where(
                is_fixed[0], jax.vmap(lambda *s: step.run(arrays[0], *s)[0])(*spans[1:]), whole
            )
        if step.name == "mul":
            is_zero = is_fixed[0] & (arrays[0] == 0) | is_fixed[1] & (arrays[1] == 0)
            return jnp.where(is_zero, -np.inf, whole)
        return whole
    if mixed is None or step.name == "conv_general_dilated":
        return _union(map(_over, spans))
    parts = [_over(span, axes, keepdims=True) for span, axes in zip(spans, mixed, strict=True)]
    if kind == "reduction":
        return _union(_over(part, mixed[0]) if part.ndim > 1 else part for part in parts)
    if kind == "product":
        dimensions, (left, right) = step.params["dimension_numbers"], parts
        product = jax.vmap(lambda a, b: jax.lax.dot_general(a, b, dimensions))
        return jnp.maximum(product(left, jnp.ones_like(right)), product(jnp.ones_like(left), right))
    # A result of another rank, such as a matrix's eigenvalues, shares only the leading axes.
    batch = min((min(axes, default=len(shape)) for axes in mixed), default=0)
    return _union(
        part
        if part.ndim == len(shape) + 1
        else jnp.expand_dims(_over(part, range(batch, part.ndim - 1)), range(batch - len(shape), 0))
        for part in parts
    )


def _by_start(step: Step, arrays: list[Any], spans: list[Any]) -> jax.Array:
    """A slice that is read or written at a start which is computed."""
    count = 1 if rule_of(step).kind == "lookup" else 2
    start, axes = _union(spans[count:] or [_over(spans[0])]), (mixed_axes(step) or [set()])[0]
    moved = jax.vmap(lambda *own: step.run(*own, *arrays[count:])[0])(*spans[:count])
    anywhere = _union(_over(span, axes, keepdims=True) for span in spans[:count])
    if count == 2:  # Only what is written reads the start, unless that is free.
        written = _union([spans[1], start])
        moved = jax.vmap(lambda a, b: step.run(a, b, *arrays[2:])[0])(spans[0], written)
        return jnp.where(start[-1] == FREE, _union([anywhere, start]), moved)
    return _union([jnp.where(start[-1] == FREE, anywhere, moved), start])


def _by_index(step: Step, arrays: list[Any], spans: list[Any]) -> jax.Array:
    """A gather or a scatter. Along an axis whose index is free, any element may be the one."""
    numbers, is_free = step.params["dimension_numbers"], spans[1][-1] == FREE
    indices, own = jnp.where(is_free, 0, arrays[1]), _over(spans[1], [spans[1].ndim - 2])

    def blurred(span: Any) -> Any:
        for column, axis in enumerate(indexed_axes(step)[0]):
            span = jnp.where(is_free[..., column].any(), _over(span, [axis], keepdims=True), span)
        return span

    if step.name == "gather":
        settings = {"fill_value": -np.inf, "indices_are_sorted": False, "unique_indices": False}
        picked = jax.vmap(lambda span: step.run(span, indices, **settings)[0])(blurred(spans[0]))
        return jnp.maximum(picked, jnp.expand_dims(own, [a + 1 for a in numbers.offset_dims]))
    updates = jnp.maximum(
        spans[2], jnp.expand_dims(own, [a + 1 for a in numbers.update_window_dims])
    )
    blank = jnp.full(spans[0].shape[1:], -np.inf)
    landed = jax.vmap(lambda span: jax.lax.scatter_max(blank, indices, span, numbers))(updates)
    return jnp.maximum(spans[0], blurred(landed))
