"""The axes along which each of JAX's operations combines or moves elements.

Along any other axis, element i of a result is computed from element i of each operand alone.
"""

import math
from collections.abc import Iterable
from typing import Any

from bayesuq._jaxpr.operations import ELEMENTWISE

_ALONG_NO_AXIS = ELEMENTWISE | {"broadcast_in_dim", "squeeze", "stack", "transpose"}
# The parameter that names the axis or axes, for all operands alike.
_AXIS_PARAMETER = {
    **dict.fromkeys(("argmax", "argmin"), "axes"),
    **{f"reduce_{kind}": "axes" for kind in ("sum", "prod", "max", "min", "and", "or", "xor")},
    **{f"cum{kind}": "axis" for kind in ("sum", "prod", "max", "min", "logsumexp")},
    **dict.fromkeys(("split", "unstack", "top_k"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    **dict.fromkeys(("reduce", "rev"), "dimensions"),
}
_ON_MATRICES = ("cholesky", "eig", "eigh", "lu", "qr", "schur", "svd", "tridiagonal")

Axes = list[Iterable[int]]


def mixed_axes(equation: Any) -> Axes | None:
    """For each operand, the axes along which elements meet or move. `None` if nobody knows."""
    operation, params = equation.primitive.name, equation.params
    shapes = [atom.aval.shape for atom in equation.invars]
    if operation in _ALONG_NO_AXIS:
        return [() for _ in shapes]
    if operation in _AXIS_PARAMETER:
        axes = params.get(_AXIS_PARAMETER[operation], len(shapes[0]) - 1)
        return [axes if isinstance(axes, Iterable) else (axes,) for _ in shapes]
    if operation in _ON_MATRICES:
        return [_last(shapes[0], 2)]
    if operation.startswith("scatter"):
        return _scatter(params["dimension_numbers"], *shapes)
    if operation.startswith("reduce_window"):
        return [_windowed(params) for _ in shapes]
    axes = _other(operation, params, shapes, equation.outvars)
    return axes and axes + [()] * (len(shapes) - len(axes))


def _other(operation: str, params: Any, shapes: list[Any], outputs: Any) -> Axes | None:
    match operation:
        case "dot_general":
            return list(params["dimension_numbers"][0])
        case "conv_general_dilated":
            batch = params["dimension_numbers"].lhs_spec[0]
            apart = {batch} if params["batch_group_count"] == 1 else set()
            return [set(range(len(shapes[0]))) - apart, range(len(shapes[1]))]
        case "slice" | "dynamic_slice" | "tile":
            return [_unequal(shapes[0], outputs[0].aval.shape)]
        case "dynamic_update_slice":
            return [_unequal(*shapes[:2])] * 2
        case "pad":
            return [[axis for axis, sides in enumerate(params["padding_config"]) if any(sides)]]
        case "gather":
            numbers = params["dimension_numbers"]
            partial = set(_unequal(shapes[0], params["slice_sizes"]))
            moved = partial.union(numbers.start_index_map) - set(numbers.operand_batching_dims)
            return [moved, _last(shapes[1], 1)]
        case "triangular_solve":
            return [_last(shapes[0], 2), [len(shapes[1]) - 1 - params["left_side"]]]
        case "householder_product":
            return [_last(shapes[0], 2), _last(shapes[1], 1)]
        case "lu_pivots_to_permutation":
            return [_last(shapes[0], 1)]
        case "fft":
            return [_last(shapes[0], len(params["fft_lengths"]))]
    return None


def _last(shape: tuple[int, ...], count: int) -> range:
    return range(len(shape) - count, len(shape))


def _unequal(first: Iterable[int], second: Iterable[int]) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(first, second, strict=True)) if a != b]


def _windowed(params: Any) -> list[int]:
    keys = ("window_dimensions", "window_strides", "base_dilation", "padding")
    windows = zip(*(params[key] for key in keys), strict=True)
    return [axis for axis, window in enumerate(windows) if window != (1, 1, 1, (0, 0))]


def _scatter(numbers: Any, operand: Any, indices: Any, updates: Any) -> Axes:
    """Updates meet unless they lie along a batch axis, or in a window that spans the operand."""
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


def keeps_rows_apart(equations: Iterable[Any], before: list[int], after: list[int]) -> bool:
    """Whether a reshape leaves each row's elements in one run of one axis."""
    return len(before) == len(after) and all(
        equation.params.get("dimensions") is None
        and math.prod(equation.invars[0].aval.shape[:old])
        == math.prod(equation.outvars[0].aval.shape[:new])
        for equation in equations
        for old, new in zip(before, after, strict=True)
    )


def picks_own_rows(equation: Any, operands: list[list[int]], columns: tuple[bool, ...]) -> bool:
    """Whether a gather or scatter indexes the rows, and nothing else, by their own positions."""
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "gather":
        indexed, single = numbers.start_index_map, numbers.collapsed_slice_dims
    else:
        indexed, single = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
    own = {axis for axis, is_own in zip(indexed, columns, strict=False) if is_own}
    lengths = [equation.invars[1].aval.shape[axis] for axis in operands[1]]
    is_as_long = all([equation.invars[0].aval.shape[axis]] == lengths for axis in own)
    return bool(own) and is_as_long and own == set(operands[0]) and own <= set(single)
