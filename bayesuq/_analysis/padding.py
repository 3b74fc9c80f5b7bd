"""Rows padded to a capacity with weight zero, so that data which grow share compiled code.

Whether to pad depends on the model and its data alone, so a seed means the same in any process.
"""

from dataclasses import replace

import numpy as np

from bayesuq._analysis.analysis import analysis_of
from bayesuq._analysis.row_traces import RowArguments, candidates, follow_rows
from bayesuq._model.bound import BoundModel, bind

_FEWEST_ROWS = 20
# Padding may always cost this many operations, which is about a sampler's own step.
_SPARE_WORK, _LONG_STEP = 2e4, 128
# Past this, a gradient's cost matters more than a compilation.
_MUCH_WORK = 1e6


def padded(bound: BoundModel) -> BoundModel:
    """A model with the same density and more rows; or `bound`, unless traces prove one."""
    return bound.derived(_padded) or bound


def _padded(bound: BoundModel) -> BoundModel | None:
    structure, source, size = bound.structure, bound.source, bound.num_rows or 0
    is_plain = bound.treatment.interpret_parameters and not (source.carried or source.mode)
    if size < _FEWEST_ROWS or not is_plain or not structure.work < np.inf:
        return None
    is_special = bound.code or bound.arguments.static.gaps or structure.row_factors
    if is_special or any(size in block.shape for block in bound.layout.values()):
        return None
    capacity = _capacity(size, structure.work)
    rows = next(candidates(bound, structure.row_sites, size))
    question = "padding", capacity, rows
    if not analysis_of(bound).shared(question, lambda: _is_proved(bound, rows, size, capacity)):
        return None
    # Repeats of real rows are as valid as those are.
    taken = rows.take(bound.arguments, np.arange(capacity) % size)
    weights = np.pad(
        np.ones(size) if source.weights is None else source.weights, (0, capacity - size)
    )
    longer = replace(source, values=taken.values, weights=weights, coords={}, index=None)
    try:
        found = bind(replace(longer, network=False, buffers=bound.arguments.buffers))
    except Exception:  # A plate of a fixed size breaks in whatever way its model happens to.
        return None
    is_same = found.layout == bound.layout and found.row_terms == bound.row_terms
    for name in structure.sites.keys() - set(bound.row_terms):
        terms = found.structure.sites[name].batch_shape
        is_same &= terms == structure.sites[name].batch_shape
    return (
        replace(found, treatment=bound.treatment)
        if is_same and found.num_rows == capacity
        else None
    )


def _capacity(size: int, work: float) -> int:
    """Above `size` by at most a quarter, unless rows are cheap."""
    step = 1 << size.bit_length() - (5 if work > _MUCH_WORK else 3)
    if _LONG_STEP * work / size <= _SPARE_WORK:
        step = max(step, _LONG_STEP)
    return (size // step + 1) * step


def _is_proved(bound: BoundModel, rows: RowArguments, size: int, capacity: int) -> bool:
    """Whether, at both sizes, each row's term reads its own row, and no other term reads any."""
    if not rows.arrays or not set(rows.arrays) <= bound.arguments.arrays.keys():
        return False
    try:
        traces = follow_rows(bound, bound.arguments, rows, size, (size, capacity))
    except Exception:  # As above.
        return False
    for name, flow in traces.sites.items():
        facts = bound.structure.sites[name]
        if name not in bound.row_terms:
            is_sound = not flow.origins and not flow.axes
        else:
            is_by_row = flow.is_by_row and flow.axes == (0,) and not (flow.event or facts.scanned)
            is_sound = is_by_row and all(origin.kind == "argument" for origin in flow.origins)
        if not is_sound:
            return False
    return True
