"""Another library's predictor as a method of a study."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bayesuq._errors import DataError
from bayesuq._predictive.predictive import Predictor


@dataclass(frozen=True)
class Trainer:
    """The user's `function(train, seed, **settings)`, which returns a `Predictor`."""

    function: Callable[..., Any]
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.function).bind(None, seed=0, **self.settings)
        except TypeError as error:
            raise DataError(
                f"{self.function.__name__} must be a subclass of bq.Method, or a function of "
                f"(train, seed) and its settings that returns a bq.Predictor: {error}."
            ) from error

    def train(self, data: Any, seed: int) -> Predictor:
        # The other methods need the same arrays, and a library may scale them in place.
        found = self.function(copy.deepcopy(data), seed=seed, **self.settings)
        if not isinstance(found, Predictor):
            raise DataError(
                f"The function returned a {type(found).__name__}. Wrap it in a class with "
                "predict(data) and observed(data), as bq.Predictor shows."
            )
        return found
