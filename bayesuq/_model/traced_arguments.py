"""Which of a model's arguments JAX can trace, and what to say if it cannot run the model."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bayesuq._errors import BayesuqError, DataError, UnsupportedModelError
from bayesuq._model.arguments import Arguments, Model, Static, describe, is_numbers, parameters
from bayesuq._model.coordinates import Block, Layout, discover_layout
from bayesuq._runtime.programs import tracing


class MixedPrecision(DataError):
    """The model names a type of 32 bits where one of 64 is due."""


def trace_arguments(
    model: Model,
    given: Mapping[str, Any],
    values: Mapping[str, Any],
    dtype: np.dtype,
    **settings: Any,
) -> tuple[Arguments, Layout]:
    """Trace every array that can be traced. `values` is `given` with array-likes as arrays.

    `settings` are other fields of `Static`.
    """
    positional = tuple(n for n, p in parameters(model).items() if p.kind is p.POSITIONAL_ONLY)
    arrays = [name for name, value in values.items() if is_numbers(value)]

    def attempt(
        traced: list[str], fixed: Mapping[str, Any]
    ) -> tuple[Arguments, Layout] | Exception:
        untraced = {name: fixed[name] for name in values if name not in traced}
        static = Static(untraced, positional, **settings)
        arguments = Arguments({name: values[name] for name in traced}, static)
        found: dict[str, Block] = {}
        try:
            with tracing(dtype):
                jax.eval_shape(lambda a: found.update(discover_layout(model, a)), arguments)
        except BayesuqError:
            raise
        except Exception as error:
            return error
        return arguments, found

    whole = attempt(arrays, values)
    if not isinstance(whole, Exception):
        return whole
    # A list may hold settings, such as layer sizes, and a model may read a table's columns.
    as_given = {
        name: value
        if isinstance(value, list | tuple) or hasattr(value, "columns")
        else values[name]
        for name, value in given.items()
    }
    for fixed in (as_given, values):
        best = attempt([], fixed)
        if not isinstance(best, Exception):
            break
    if isinstance(best, Exception):
        raise model_failure(
            best if isinstance(whole, jax.errors.JAXTypeError) else whole, model, values
        )
    for name in arrays:
        wider = attempt([*best[0].arrays, name], fixed)
        best = best if isinstance(wider, Exception) else wider
    return best


def model_failure(error: Exception, model: Model, values: Mapping[str, Any]) -> BayesuqError:
    """What the model raised, as an error with a remedy."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    file = getattr(getattr(model, "__code__", None), "co_filename", None)
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
    first_line += f"; at line {lines[-1]}" if lines else ""
    failure: BayesuqError
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        failure = UnsupportedModelError(
            f"JAX cannot trace the model ({first_line}). Use jax.numpy in place of NumPy, and "
            "jnp.where in place of `if`, on values that depend on a latent site."
        )
    elif isinstance(error, TypeError) and re.search(r"(int|float)32.*(int|float)64", str(error)):
        failure = MixedPrecision(
            f"The model mixes 32 and 64 bits ({first_line}). Write dtype=int or float in place of "
            "jnp.int32 or jnp.float32, or fit with dtype='float32'."
        )
    else:
        failure = DataError(
            f"The model raised {type(error).__name__} ({first_line}). Check it against its "
            f"arguments: {describe(values)}."
        )
    failure.__cause__ = error
    return failure
