"""Running compiled code on all cores, and whether to vectorise it instead."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")


def is_vectorising() -> bool:
    """Whether JAX runs on an accelerator. `BAYESUQ_VECTORISE` set to 1 or 0 overrules that."""
    choice = os.environ.get("BAYESUQ_VECTORISE")
    return choice == "1" if choice in ("0", "1") else jax.default_backend() != "cpu"


def count_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function`, which may call programs but never trace, on all cores, keeping order.

    Keep each call under about half a second: Ctrl-C waits for those that are running. Call programs
    by `numpy`, which waits for the result, so that the work stays on the thread.
    """
    items = list(items)
    if len(items) == 1 or count_cores() == 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(count_cores())
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
