"""Facts about JAX's primitives that several analyses of a jaxpr need."""

from typing import Any

#: Operations that only call the one jaxpr among their parameters.
CALLS = frozenset(
    {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
)
_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh cospi device_put digamma div eq eq_to erf erf_inv erfc exp
    exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow
    is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul name ne neg
    nextafter not one_minus_square optimization_barrier or polygamma polynomial population_count
    pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square stage stop_gradient sub tan tanh tanpi xor zeros_like zeta
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


def scan_carry(equation: Any) -> slice:
    """Which operands of a `scan` are its carry."""
    if "num_carry" in equation.params:  # Before JAX 0.12
        first, count = equation.params["num_consts"], equation.params["num_carry"]
    else:
        first, count, _ = map(len, equation.params["ft_in"].unpack())
    return slice(first, first + count)
