"""Whether each latent site's term of the log density integrates to one."""

from typing import Any

import jax
import numpy as np

from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._runtime.programs import tracing


def improper_priors(bound: BoundModel) -> tuple[str, ...]:
    """The latent sites whose prior is flat, masked or raised to a power."""
    return bound.derived(_improper_priors)


def _improper_priors(bound: BoundModel) -> tuple[str, ...]:
    found = set(bound.structure.improper)

    def find_scaled(position: Any, data: Batch) -> None:
        sites = bound.sites(position, data)
        scales = {name: sites[name].scale for name in bound.layout}
        found.update(n for n, s in scales.items() if not (isinstance(s, float | int) and s == 1))

    with tracing(bound.dtype):
        jax.eval_shape(find_scaled, np.zeros(bound.size, bound.dtype), bound.data.unweighted())
    return tuple(name for name in bound.layout if name in found)
