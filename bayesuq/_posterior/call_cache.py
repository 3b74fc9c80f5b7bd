"""Work that need not be repeated while neither the model nor the data can change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from bayesuq._model.bound import BoundModel
from bayesuq._queries.new_data import query_of
from bayesuq._queries.outcomes import observed
from bayesuq._queries.query import Query

Result = TypeVar("Result")

_answers: ContextVar[dict[tuple[Any, ...], Any] | None] = ContextVar("call_cache", default=None)


@contextmanager
def call_cache() -> Iterator[None]:
    """Between a user's calls anything may be edited; within one call, answers can be kept."""
    outer = _answers.get()
    token = _answers.set({} if outer is None else outer)
    try:
        yield
    finally:
        _answers.reset(token)


def once(name: str, subjects: tuple[Any, ...], work: Callable[[], Result]) -> Result:
    """`work()`; inside `call_cache`, its first answer under this name for these very objects."""
    answers = _answers.get()
    if answers is None:
        return work()
    key = (name, *map(id, subjects))
    if key not in answers:
        # Holding the subjects keeps their ids from being reused.
        answers[key] = work(), subjects
    return answers[key][0]


def query_once(bound: BoundModel, data: Any, units: str | None, positions: Any = None) -> Query:
    return once(f"query of {units}", (bound, data), lambda: query_of(bound, data, units, positions))


def observed_once(bound: BoundModel, data: Any, positions: Any = None) -> np.ndarray:
    return once("observed", (bound, data), lambda: observed(bound, data, positions))
