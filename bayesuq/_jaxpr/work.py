"""How much arithmetic a traced program does: a budget that, unlike the clock, is repeatable."""

import math

from jax.extend.core import Jaxpr, jaxprs_in_params

_FACTORISATIONS = ("cholesky", "eigh", "lu", "qr", "svd")
# Matrix kernels do about this many operations in the time of an elementwise one.
_MATRIX_SPEED = 8


def count_work(jaxpr: Jaxpr) -> float:
    """Roughly the numbers that it computes; infinite with an adaptive loop or a callback."""
    total = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in ("while", "pure_callback", "io_callback"):
            return math.inf
        size = max((getattr(result.aval, "size", 1) for result in equation.outvars), default=0)
        shape: tuple[int, ...] = (
            getattr(equation.invars[0].aval, "shape", ()) if equation.invars else ()
        )
        if name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            size *= 1 + math.prod(shape[axis] for axis in summed) / _MATRIX_SPEED
        elif name in (*_FACTORISATIONS, "triangular_solve"):
            size *= 1 + shape[-1] / _MATRIX_SPEED
        inner = sum(map(count_work, jaxprs_in_params(equation.params)))
        total += inner * max(equation.params.get("length", 1), 1) if inner else size
    return total
