"""The posterior at a temperature, as every sampler understands it."""

from numbers import Real
from typing import Any

import jax
import numpy as np

from bayesuq._errors import DataError
from bayesuq._methods.base import Method
from bayesuq._model.bound import BoundModel


def tempered_log_density(
    bound: BoundModel, position: Any, data: Any, temperature: Any
) -> jax.Array:
    """The log density when the posterior of the constrained values is raised to 1 / temperature.

    The Jacobian is left alone, so that the answer does not depend on how supports are unfolded.
    """
    terms = bound.terms(position, data)
    return (terms.prior + terms.rows + terms.rest) / temperature + terms.jacobian


def temperature_notes(temperature: float) -> tuple[str, ...]:
    """A reminder that tempered draws are not the model's posterior."""
    if temperature == 1:
        return ()
    return (
        f"The log posterior, prior included, was divided by a temperature of {temperature:g}. "
        "The draws and their checks describe that distribution, not the model's posterior.",
    )


def require_between(method: Method, setting: str, low: float, high: float = np.inf) -> None:
    """Refuse a setting that is not a number strictly between `low` and `high`."""
    value = getattr(method, setting)
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        bounds = f"above {low:g}" if high == np.inf else f"between {low:g} and {high:g}"
        raise DataError(
            f"{type(method).__name__}'s {setting} must be a number {bounds}; got {value!r}."
        )
