"""The one table of JAX's primitives: the axes that each mixes, its linearity and its cost.

Along an axis that is not mixed, element i of a result is computed from element i of each operand
alone. A primitive that is not listed mixes everything, and is not linear.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from bayesuq._jaxpr.graph import Graph, Step
from bayesuq._jaxpr.tags import TAG

Axes = list[Iterable[int]]
# Matrix kernels do about this many operations in the time of an elementwise one.
_MATRIX_SPEED = 8


def _nonlinear(step: Step, degrees: list[float]) -> float:
    return math.inf


@dataclass(frozen=True)
class Rule:
    """What analyses need to know of a primitive.

    Attributes:
        kind: `elementwise`; `moves`, if it only rearranges elements; `lookup` and `update`, which
            do so by an index; `product`; `factorisation`; `reduction`; `random`; or `callback`.
        mixed: The axes along which elements meet or move, for each operand that has any.
        degree: Its results' degree as polynomials, from its operands', of which one is not 0.
        cost: Its operations for each element of its largest result.
        bends: Whether networks use it as an activation.
    """

    kind: str = ""
    mixed: Callable[[Step], Axes] | None = None
    degree: Callable[[Step, list[float]], float] = _nonlinear
    cost: Callable[[Step], float] = lambda step: 1.0
    bends: bool = False


def _linear(*, fixed: slice = slice(0)) -> Callable[[Step, list[float]], float]:
    """In all operands together, while the `fixed` ones, such as indices, are constant."""
    return lambda step, degrees: math.inf if any(degrees[fixed]) else max(degrees)


def _bilinear(step: Step, degrees: list[float]) -> float:
    return sum(degrees)


def _power(step: Step, degrees: list[float]) -> float:
    exponent = step.params.get("y", 2)
    return exponent * degrees[0] if exponent > 0 else math.inf


def _converted(step: Step, degrees: list[float]) -> float:
    return degrees[0] if step.params["new_dtype"].kind in "fc" else math.inf


def _none(step: Step) -> Axes:
    return []


def _named(parameter: str) -> Callable[[Step], Axes]:
    """The axis or axes that a parameter names, or else the last, for all operands alike."""

    def mixed(step: Step) -> Axes:
        axes = step.params.get(parameter, len(step.operands[0].shape) - 1)
        return [axes if isinstance(axes, Iterable) else (axes,)] * len(step.operands)

    return mixed


def _last(*counts: int) -> Callable[[Step], Axes]:
    return lambda step: [
        range(len(value.shape) - count, len(value.shape))
        for value, count in zip(step.operands, counts, strict=False)
    ]


def _unequal(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b]


def _resized(step: Step) -> Axes:
    return [_unequal(step.operands[0].shape, step.results[0].shape)]


def _overwritten(step: Step) -> Axes:
    return [_unequal(step.operands[0].shape, step.operands[1].shape)] * 2


def _padded(step: Step) -> Axes:
    return [[axis for axis, sides in enumerate(step.params["padding_config"]) if any(sides)]]


def _contracted(step: Step) -> Axes:
    return list(step.params["dimension_numbers"][0])


def _convolved(step: Step) -> Axes:
    images, kernel = (range(len(value.shape)) for value in step.operands)
    batch = step.params["dimension_numbers"].lhs_spec[0]
    return [set(images) - ({batch} if step.params["batch_group_count"] == 1 else set()), kernel]


def _windowed(step: Step) -> Axes:
    keys = ("window_dimensions", "window_strides", "base_dilation", "padding")
    windows = zip(*(step.params[key] for key in keys), strict=True)
    axes = [axis for axis, window in enumerate(windows) if window != (1, 1, 1, (0, 0))]
    return [axes] * len(step.operands)


def _solved(step: Step) -> Axes:
    return [*_last(2)(step), [len(step.operands[1].shape) - 1 - step.params["left_side"]]]


def _transformed(step: Step) -> Axes:
    return _last(len(step.params["fft_lengths"]))(step)


def _gathered(step: Step) -> Axes:
    numbers, (operand, indices) = step.params["dimension_numbers"], step.operands
    moved = {*_unequal(operand.shape, step.params["slice_sizes"]), *numbers.start_index_map}
    return [moved - set(numbers.operand_batching_dims), [len(indices.shape) - 1]]


def _scattered(step: Step) -> Axes:
    """Updates meet unless they lie along a batch axis, or in a window that spans the operand."""
    numbers = step.params["dimension_numbers"]
    operand, indices, updates = (value.shape for value in step.operands)
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    windowed = [axis for axis in range(len(operand)) if axis not in dropped]
    partial = {
        axis: window
        for axis, window in zip(windowed, numbers.update_window_dims, strict=True)
        if operand[axis] != updates[window] or axis in numbers.scatter_dims_to_operand_dims
    }
    scattered = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    loose = [a for a in range(len(indices)) if a not in numbers.scatter_indices_batching_dims]
    return [
        {*numbers.inserted_window_dims, *partial},
        loose,
        {*partial.values(), *(scattered[axis] for axis in loose[:-1])},
    ]


def _product_cost(step: Step) -> float:
    summed = step.params["dimension_numbers"][0][0]
    return 1 + math.prod(step.operands[0].shape[axis] for axis in summed) / _MATRIX_SPEED


def _matrix_cost(step: Step) -> float:
    return 1 + step.operands[0].shape[-1] / _MATRIX_SPEED


_PLAIN_FUNCTIONS = """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e bitcast_convert_type cbrt ceil clamp clz cos cosh cospi digamma eq eq_to erf_inv exp
    exp2 exp2m1 floor fma fmuladd ge gt igamma igamma_grad_a igammac is_finite le le_to lgamma log
    log2 log2p1 lt lt_to min ne nextafter not one_minus_square optimization_barrier or polygamma
    polynomial population_count pow reduce_precision regularized_incomplete_beta rem round rsqrt
    shift_left shift_right_arithmetic shift_right_logical sign sinh sinpi sqrt stop_gradient tan
    tanpi xor zeros_like zeta
"""
_SUMS = f"add add_any sub neg copy name stage {TAG} real imag conj complex device_put"
_TABLE = {
    _PLAIN_FUNCTIONS: Rule("elementwise", _none),
    "tanh logistic max erf erfc log1p expm1 sin": Rule("elementwise", _none, bends=True),
    f"{_SUMS} sharding_constraint": Rule("elementwise", _none, _linear()),
    "select_n": Rule("elementwise", _none, _linear(fixed=slice(1)), bends=True),
    "mul": Rule("elementwise", _none, _bilinear),
    "div": Rule("elementwise", _none, _linear(fixed=slice(1, 2))),
    "square integer_pow": Rule("elementwise", _none, _power),
    "convert_element_type": Rule("elementwise", _none, _converted),
    "broadcast_in_dim squeeze stack transpose": Rule("moves", _none, _linear()),
    "reshape": Rule("moves", None, _linear()),
    "slice tile": Rule("moves", _resized, _linear()),
    "split unstack": Rule("moves", _named("axis"), _linear()),
    "concatenate": Rule("moves", _named("dimension"), _linear()),
    "rev": Rule("moves", _named("dimensions"), _linear()),
    "pad": Rule("moves", _padded, _linear()),
    "gather": Rule("lookup", _gathered, _linear(fixed=slice(1, 2))),
    "dynamic_slice": Rule("lookup", _resized, _linear(fixed=slice(1, None))),
    "scatter scatter-add scatter-sub": Rule("update", _scattered, _linear(fixed=slice(1, 2))),
    "scatter-mul scatter-min scatter-max": Rule("update", _scattered),
    "dynamic_update_slice": Rule("update", _overwritten, _linear(fixed=slice(2, None))),
    "reduce_sum": Rule("reduction", _named("axes"), _linear()),
    "reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin": Rule(
        "reduction", _named("axes")
    ),
    "reduce": Rule("reduction", _named("dimensions")),
    "reduce_window_sum": Rule("", _windowed, _linear()),
    "reduce_window reduce_window_max reduce_window_min": Rule("", _windowed),
    "cumsum": Rule("", _named("axis"), _linear()),
    "cumprod cummax cummin cumlogsumexp top_k": Rule("", _named("axis")),
    "sort": Rule("", _named("dimension")),
    "fft": Rule("", _transformed, _linear()),
    "dot_general": Rule("product", _contracted, _bilinear, _product_cost),
    "conv_general_dilated": Rule("product", _convolved, _bilinear),
    "cholesky eig eigh lu qr schur svd tridiagonal": Rule(
        "factorisation", _last(2), cost=_matrix_cost
    ),
    "triangular_solve": Rule("", _solved, _linear(fixed=slice(1)), _matrix_cost),
    "householder_product": Rule("", _last(2, 1)),
    "lu_pivots_to_permutation": Rule("", _last(1)),
    # Each element that these give is as random as any other, wherever it stands.
    "random_bits random_split random_fold_in random_wrap random_unwrap": Rule("random"),
    "pure_callback io_callback": Rule("callback", cost=lambda step: math.inf),
    "while": Rule(cost=lambda step: math.inf),
}
_RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}
_UNKNOWN = Rule()


def rule_of(step: Step) -> Rule:
    return _RULES.get(step.name, _UNKNOWN)


def mixed_axes(step: Step) -> list[set[int]] | None:
    """For each operand, the axes along which elements meet or move. `None` if nobody knows."""
    if (mixed := rule_of(step).mixed) is None:
        return None
    axes = [*map(set, mixed(step))]
    return axes + [set()] * (len(step.operands) - len(axes))


def indexed_axes(step: Step) -> tuple[Any, Any]:
    """The axis that each column of a gather's or scatter's index runs along; and those dropped."""
    numbers = step.params["dimension_numbers"]
    if step.name == "gather":
        return numbers.start_index_map, numbers.collapsed_slice_dims
    return numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims


def count_work(graph: Graph) -> float:
    """Roughly the numbers that it computes; infinite with an adaptive loop or a callback.

    Unlike the clock, it is a budget that can be repeated.
    """
    total = 0.0
    for step in graph.steps:
        if (cost := rule_of(step).cost(step)) == math.inf:
            return cost
        inner = sum(map(count_work, step.bodies)) * max(step.params.get("length", 1), 1)
        total += inner or cost * max((math.prod(v.shape) for v in step.results), default=0)
    return total


def largest_factorisation(graph: Graph) -> int:
    """The side of the largest matrix that it factorises."""
    steps = (step for step in graph.all_steps() if rule_of(step).kind == "factorisation")
    return max((min(step.operands[0].shape[-2:]) for step in steps), default=0)
