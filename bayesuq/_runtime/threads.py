"""Running chains and members side by side: on threads on a CPU, vectorised on a GPU.

Each is written as a host loop of its own that calls compiled programs. To vectorise them, their
threads meet at every call, and one call of the program's `vmap` serves them all.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from time import perf_counter
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")
# From each lane's arguments to each lane's result.
Vectorised = Callable[[list[tuple[Any, ...]]], list[Any]]

#: How long the host may go without a look at progress and at Ctrl-C.
ROUND_SECONDS = 0.2
_MAX_LANES = 32

#: On a thread of `map_members`, what to hand a call to so that it joins the others'.
joint_call: ContextVar[Callable[[Vectorised, tuple[Any, ...]], Any] | None] = ContextVar(
    "joint_call", default=None
)


def is_vectorising() -> bool:
    """Whether JAX runs on an accelerator. `BAYESUQ_VECTORISE` set to 1 or 0 overrules that."""
    choice = os.environ.get("BAYESUQ_VECTORISE")
    return choice == "1" if choice in ("0", "1") else jax.default_backend() != "cpu"


def count_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function`, which may call programs but never trace, on all cores, keeping order.

    Keep each call under about half a second: Ctrl-C waits for those that are running.
    """
    pool = ThreadPoolExecutor(count_cores())
    try:
        return list(pool.map(lambda item: jax.block_until_ready(function(item)), items))
    finally:
        pool.shutdown(cancel_futures=True)


def map_members(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`thread_map` for chains or members, which call the same programs on the same data."""
    items = list(items)
    if len(items) < 2 or not is_vectorising():
        return thread_map(function, items)
    # One width for all groups, so that they share their compiled code.
    width = -(-len(items) // -(-len(items) // _MAX_LANES))
    results: list[Result] = []
    for start in range(0, len(items), width):
        group = items[start : start + width]
        results += _Meeting(len(group), width).run(function, group)
    return results


def run_to_end(runs: list[Iterator[int]], progress: Callable[[int], object]) -> None:
    """Exhaust iterators that each yield the steps just made, side by side."""

    def work_a_while(run: Iterator[int]) -> int:
        made, deadline = 0, perf_counter() + ROUND_SECONDS
        for count in run:
            made += count
            # The clock decides when the host next looks up, never what a step does.
            if perf_counter() > deadline:
                break
        return made

    while made := sum(map_members(work_a_while, runs)):
        progress(made)


class _Meeting:
    """Holds each thread's call until every thread has made one or has ended."""

    def __init__(self, count: int, width: int) -> None:
        self._running, self._width = count, width
        self._calls: list[tuple[Vectorised, tuple[Any, ...], Future]] = []
        self._lock = threading.Lock()

    def run(self, function: Callable[[Item], Result], items: list[Item]) -> list[Result]:
        def attend(item: Item, outcome: Future) -> None:
            joint_call.set(self._call)
            try:
                outcome.set_result(function(item))
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                with self._lock:
                    self._running -= 1
                    self._serve_if_complete()

        # Plain threads, since one that a pool cancelled unstarted would be awaited for ever.
        outcomes: list[Future] = [Future() for _ in items]
        for item, outcome in zip(items, outcomes, strict=True):
            threading.Thread(target=attend, args=(item, outcome), daemon=True).start()
        wait(outcomes)
        return [outcome.result() for outcome in outcomes]

    def _call(self, vectorised: Vectorised, arguments: tuple[Any, ...]) -> Any:
        answer: Future = Future()
        with self._lock:
            self._calls.append((vectorised, arguments, answer))
            self._serve_if_complete()
        return answer.result()

    def _serve_if_complete(self) -> None:
        if len(self._calls) < self._running:
            return
        by_program = defaultdict(list)
        for vectorised, arguments, answer in self._calls:
            by_program[vectorised].append((arguments, answer))
        self._calls = []
        for vectorised, calls in by_program.items():
            lanes, answers = map(list, zip(*calls, strict=True))
            try:
                # Spare lanes repeat the first, so that no result depends on who else was there.
                results = vectorised(lanes + lanes[:1] * (self._width - len(lanes)))
            except Exception as error:
                for answer in answers:
                    answer.set_exception(error)
            else:
                for answer, result in zip(answers, results, strict=False):
                    answer.set_result(result)
