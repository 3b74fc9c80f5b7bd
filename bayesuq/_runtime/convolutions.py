"""Keep convolutions fast inside compiled loops on a CPU.

XLA's quick CPU kernel wants images as (batch, ..., features) and kernels as (..., inputs, outputs).
XLA transposes other layouts to suit it only outside loops. Inside one it falls back to code that is
many times slower, and a convolution's gradient always has another layout.
"""

from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, primitives, subjaxprs
from jax.interpreters import mlir


def _transposed_convolution(
    images: Any, kernel: Any, *, dimension_numbers: Any, **rest: Any
) -> Any:
    (batch, features, *space), (outputs, inputs, *window), result = dimension_numbers
    last = images.ndim - 1
    image_axes = (0, last, *range(1, last))
    kernel_axes = (last, last - 1, *range(last - 1))
    found = primitives.conv_general_dilated_p.bind(
        images.transpose(batch, *space, features),
        kernel.transpose(*window, inputs, outputs),
        dimension_numbers=jax.lax.ConvDimensionNumbers(image_axes, kernel_axes, image_axes),
        **rest,
    )
    return found.transpose(np.argsort([result[0], *result[2:], result[1]]))


# It stands in after differentiation, so it needs no rule but these two.
_convolution = Primitive("transposed_convolution")
_convolution.def_effectful_abstract_eval(primitives.conv_general_dilated_p.abstract_eval)
mlir.register_lowering(_convolution, mlir.lower_fun(_transposed_convolution, False))


def has_convolution(jaxpr: Jaxpr) -> bool:
    own = any(equation.primitive is primitives.conv_general_dilated_p for equation in jaxpr.eqns)
    return own or any(map(has_convolution, subjaxprs(jaxpr)))


def with_fast_convolutions(program: Any) -> Any:
    """The same traced program, with every convolution in the layout of the quick kernel."""
    if isinstance(program, tuple) and any(
        isinstance(part, Jaxpr | ClosedJaxpr) for part in program
    ):
        return tuple(map(with_fast_convolutions, program))  # The branches of a `cond`.
    if isinstance(program, ClosedJaxpr) and not isinstance(program, Jaxpr):  # Before JAX 0.12
        return ClosedJaxpr(with_fast_convolutions(program.jaxpr), program.consts)
    if not isinstance(program, Jaxpr):
        return program
    return program.replace(
        eqns=[
            equation.replace(primitive=_convolution)
            if equation.primitive is primitives.conv_general_dilated_p
            else equation.replace(
                params={name: with_fast_convolutions(p) for name, p in equation.params.items()}
            )
            for equation in program.eqns
        ]
    )
