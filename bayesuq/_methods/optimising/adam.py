"""Adam's step, as every stochastic optimiser here takes it."""

from typing import Any

import numpy as np


def no_moments(size: int, dtype: np.dtype) -> Any:
    import optax  # Slow to import, and most fits never need it.

    return optax.ScaleByAdamState(np.int32(0), np.zeros(size, dtype), np.zeros(size, dtype))


def adam_step(gradient: Any, moments: Any) -> tuple[Any, Any]:
    """The step along the gradient at a rate of one, and the new moments. Traceable."""
    import optax

    # A short memory, or the huge gradients of a poor start would damp thousands of steps.
    return optax.scale_by_adam(b2=0.99).update(gradient, moments)
