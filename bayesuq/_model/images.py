"""Images, which stay bytes until the model reads them."""

import warnings
from typing import Any

import numpy as np

from bayesuq._errors import InferenceWarning

_SCALE_FACTOR = 10


def is_images(value: Any) -> bool:
    return getattr(value, "dtype", None) == np.dtype(np.uint8) and value.ndim > 1


def widened(value: Any) -> Any:
    """Bytes would overflow in the model's arithmetic."""
    return value.astype(int) if is_images(value) else value


def warn_of_other_scale(name: str, array: np.ndarray, training: np.ndarray) -> None:
    """Bytes on one side and small floats on the other are images that were scaled only once."""
    if is_images(array) == is_images(training):
        return
    new, old = (float(each.max(initial=0)) for each in (array, training))
    peak_byte, peak_float = (new, old) if is_images(array) else (old, new)
    if 0 < _SCALE_FACTOR * peak_float < peak_byte:
        warnings.warn(
            f"Argument {name!r} reaches {new:.3g} here, but {old:.3g} in the fit. If these are "
            "images, scale them as you did for the fit.",
            InferenceWarning,
            stacklevel=2,
        )
