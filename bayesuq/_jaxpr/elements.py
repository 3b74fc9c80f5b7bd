"""Which elements of a discrete site each number of a traced model is computed from.

The site's elements are numbered, and every array in the jaxpr gets a *span*, (3, *shape): minus the
least number that each element depends on, the greatest, and whether it depends on any latent. All
three are minus infinity for data, so that the span of a result is the maximum of its operands'.
An operation that is not known here makes each of its outputs depend on all of its inputs.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from bayesuq._jaxpr.operations import CALLS, ELEMENTWISE, scan_carry

_REARRANGING = {
    *("broadcast_in_dim", "reshape", "squeeze", "expand_dims", "transpose", "rev", "tile"),
    *("slice", "split", "unstack", "concatenate", "stack", "pad"),
}
_ON_MATRICES = {"cholesky", "triangular_solve"}

# An array and its span.
Tracked = tuple[Any, Any]


def span_of(shape: tuple[int, ...], numbers: Any = None, *, is_latent: bool = False) -> jax.Array:
    """The span of data, of a latent that is not numbered, or of elements with these `numbers`."""
    ends = (-np.inf, -np.inf) if numbers is None else (-numbers, numbers)
    parts = (*ends, 0 if is_latent else -np.inf)
    return jnp.stack([jnp.broadcast_to(jnp.asarray(part, np.float32), shape) for part in parts])


def follow_spans(function: Callable[..., Any], inputs: Sequence[Tracked]) -> Any:
    """The span of each array in `function(*arrays)`. It must be called while tracing."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*(array for array, _ in inputs))
    return jax.tree.unflatten(jax.tree.structure(shapes), [s for _, s in _through(traced, inputs)])


def _untracked(value: Any) -> Tracked:
    return value, span_of(jnp.shape(value))


def _through(closed: Any, inputs: Sequence[Tracked]) -> list[Tracked]:
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.constvars, map(_untracked, getattr(closed, "consts", ())), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Tracked:
        return _untracked(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        outputs = _apply(equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: Any, inputs: list[Tracked]) -> list[Tracked]:
    operation, settings = equation.primitive.name, equation.params
    if operation in CALLS:
        return _through(settings.get("jaxpr") or settings["call_jaxpr"], inputs)
    if operation == "scan":
        return _through_scan(equation, inputs)

    def evaluate(*operands: Any) -> list[Any]:
        result = equation.primitive.bind(*operands, **settings)
        return result if equation.primitive.multiple_results else [result]

    values, spans = [value for value, _ in inputs], [span for _, span in inputs]
    outputs = evaluate(*values)
    if operation in _REARRANGING:
        found = jax.vmap(evaluate)(*spans)
    elif operation in ("gather", "dynamic_slice"):
        found = [_look_up(equation, values, spans)]
    else:
        merged = _merge(operation, settings, spans)
        found = [jax.vmap(lambda m, o=out: jnp.broadcast_to(m, o.shape))(merged) for out in outputs]
    return list(zip(outputs, found, strict=True))


def _over(span: Any, axes: Sequence[int] | None = None, *, keepdims: bool = False) -> jax.Array:
    axes = range(span.ndim - 1) if axes is None else axes
    return jnp.max(span, [axis + 1 for axis in axes], keepdims=keepdims, initial=-np.inf)


def _union(spans: Sequence[Any]) -> jax.Array:
    return reduce(jax.vmap(jnp.maximum), spans)


def _merge(operation: str, settings: Any, spans: list[Any]) -> jax.Array:
    """The span of an operation's outputs, in a shape that broadcasts to theirs."""
    if not spans:
        return span_of(())
    if operation in ELEMENTWISE:
        return _union(spans)
    if operation.startswith(("reduce_", "argm")) and "axes" in settings:
        return _over(spans[0], settings["axes"])
    if operation.startswith("cum"):
        return _over(spans[0], [settings["axis"]], keepdims=True)
    if operation in _ON_MATRICES:
        return _union([_over(s, [s.ndim - 3, s.ndim - 2], keepdims=True) for s in spans])
    if operation == "dot_general":
        dimensions = settings["dimension_numbers"]
        left, right = (
            _over(s, a, keepdims=True) for s, a in zip(spans, dimensions[0], strict=True)
        )
        spread = jax.vmap(lambda a, b: jax.lax.dot_general(a, b, dimensions))
        return jnp.maximum(spread(left, jnp.ones_like(right)), spread(jnp.ones_like(left), right))
    return _union([_over(span) for span in spans])


def _look_up(equation: Any, values: list[Any], spans: list[Any]) -> jax.Array:
    """What is picked, and the index that picked it. An index that a latent moves may pick any."""
    settings = equation.params
    if equation.primitive.name == "gather":
        numbers, settings = settings["dimension_numbers"], settings | {"fill_value": -np.inf}
        axes, index = numbers.start_index_map, _over(spans[1], [spans[1].ndim - 2])
        index = jnp.expand_dims(index, [axis + 1 for axis in numbers.offset_dims])
    else:
        shape, sizes = jnp.shape(values[0]), settings["slice_sizes"]
        axes = [axis for axis, size in enumerate(sizes) if size < shape[axis]]
        index = _union([span_of(()), *spans[1:]])
    pick = jax.vmap(lambda span: equation.primitive.bind(span, *values[1:], **settings))
    anywhere = jnp.broadcast_to(_over(spans[0], axes, keepdims=True), spans[0].shape)
    return _union([jnp.where(index[2] == 0, pick(anywhere), pick(spans[0])), index])


def _through_scan(equation: Any, inputs: list[Tracked]) -> list[Tracked]:
    settings, carried = equation.params, scan_carry(equation)

    def step(carry: list[Tracked], sliced: list[Tracked]) -> tuple[list[Tracked], list[Tracked]]:
        outputs = _through(settings["jaxpr"], [*inputs[: carried.start], *carry, *sliced])
        return outputs[: len(carry)], outputs[len(carry) :]

    def swapped(arrays: list[Tracked]) -> list[Tracked]:
        return [(value, span.swapaxes(0, 1)) for value, span in arrays]

    last, stacked = jax.lax.scan(
        step,
        inputs[carried],
        swapped(inputs[carried.stop :]),
        length=settings["length"],
        reverse=settings["reverse"],
    )
    return last + swapped(stacked)
