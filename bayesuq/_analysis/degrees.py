"""Showing from a model's jaxpr that a value is linear or quadratic in some of its latent sites."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpyro
from jax.extend import core

from bayesuq._jaxpr.operations import CALLS, scan_carry
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import sites_with
from bayesuq._model.sites import Site
from bayesuq._runtime.programs import tracing

# Operations that are linear in all their operands together.
_SUMS = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "fft", "concatenate", "stack", "pad"),
    *("broadcast_in_dim", "reshape", "squeeze", "expand_dims", "transpose", "rev", "tile"),
    *("slice", "split", "unstack", "copy", "name", "stage"),
}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
# Operations that are linear only while these operands, such as indices, are constant.
_CONSTANT_OPERANDS = {
    "div": slice(1, 2),
    "triangular_solve": slice(0, 1),
    "select_n": slice(0, 1),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "scatter-add": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}
# Hessians are taken in forward mode, which a custom reverse rule forbids.
_CALLS = CALLS - {"custom_vjp_call"}


@dataclass(frozen=True, eq=False)
class Polynomials:
    """Values computed from a model's sites, traced once to be asked about any set of latents."""

    jaxpr: Any
    latents: tuple[str, ...]
    shapes: Any

    def degrees(self, variables: Collection[str]) -> Any:
        """For each value, a bound on its degree in these sites; `inf` if it is no polynomial."""
        inputs = [float(name in variables) for name in self.latents]
        inputs += [0.0] * (len(self.jaxpr.invars) - len(inputs))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), _through(self.jaxpr, inputs))


def trace_polynomials(bound: BoundModel, read: Callable[[dict[str, Site]], Any]) -> Polynomials:
    """`read(sites)`, a pytree of arrays, as a function of the latents' unconstrained values."""
    layout = bound.structure.layout

    def values(blocks: list[Any], arguments: Any) -> Any:
        named = dict(zip(layout, blocks, strict=True))
        return read(sites_with(bound.source.function, named, arguments))

    blocks = [jax.ShapeDtypeStruct(block.shape, bound.dtype) for block in layout.values()]
    # Validation asks whether each value is finite, which no polynomial does.
    with tracing(bound.dtype), numpyro.validation_enabled(False):
        traced, shapes = jax.make_jaxpr(values, return_shape=True)(blocks, bound.arguments)
    return Polynomials(traced.jaxpr, tuple(layout), shapes)


def _through(jaxpr: Any, inputs: Sequence[float]) -> list[float]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> float:
        return 0.0 if isinstance(atom, core.Literal) else known.get(atom, 0.0)

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if any(operands):
            known.update(zip(equation.outvars, _apply(equation, operands), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: Any, operands: list[float]) -> list[float]:
    operation, bodies = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
    if operation in _CALLS and len(bodies) == 1 and len(bodies[0].invars) == len(operands):
        return _through(bodies[0], operands)
    if operation == "scan":
        return _through_scan(equation, bodies[0], operands)
    if operation in _SUMS or (
        operation in _CONSTANT_OPERANDS and not any(operands[_CONSTANT_OPERANDS[operation]])
    ):
        degree = max(operands)
    elif operation in _PRODUCTS:
        degree = sum(operands)
    elif operation == "square":
        degree = 2 * operands[0]
    elif operation == "integer_pow" and equation.params["y"] > 0:
        degree = equation.params["y"] * operands[0]
    elif operation == "convert_element_type" and equation.params["new_dtype"].kind == "f":
        degree = operands[0]
    else:
        degree = math.inf
    return [degree] * len(equation.outvars)


def _through_scan(equation: Any, body: Any, operands: list[float]) -> list[float]:
    """The carry's degrees rise until they settle. Past 2 they are of no use, so count as `inf`."""
    carried = scan_carry(equation)
    while True:
        outputs = _through(body, operands)
        before = operands[carried]
        after = [max(pair) for pair in zip(before, outputs, strict=False)]
        if after == before:
            return after + outputs[len(after) :]
        operands[carried] = [degree if degree <= 2 else math.inf for degree in after]
