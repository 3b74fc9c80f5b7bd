"""One analysis of a model for several fits, each of which is timed as if it were alone."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, Self

from bayesuq._errors import BayesuqError
from bayesuq._methods.base import Method
from bayesuq._methods.problem import bind_checked
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Source
from bayesuq._posterior.fitting import fit_bound
from bayesuq._posterior.record import FitState
from bayesuq._runtime.programs import Program, reused_compilation
from bayesuq._seeds import derive_key


@dataclass(frozen=True)
class Cost:
    """What some work costs a process that has compiled nothing, and the code that this pays for."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    programs: frozenset[Program] = frozenset()

    def after(self, work: Callable[[], Any]) -> tuple[Any, "Cost"]:
        """The result of further work, and the cost with it."""
        # Otherwise the first method to need one of these would pay for it.
        for name in ("arviz_stats.base", "optax"):
            import_module(name)
        wall, cpu = time.perf_counter(), time.process_time()
        with reused_compilation() as reuse:
            reuse.found_ready |= dict.fromkeys(self.programs, False)
            result = work()
        return result, Cost(
            self.seconds + time.perf_counter() - wall + reuse.seconds,
            self.cpu_seconds + time.process_time() - cpu + reuse.cpu_seconds,
            frozenset(reuse.found_ready),
        )


@dataclass(frozen=True)
class Analysis:
    """A bound model as it stood before any fit, and what that took."""

    bound: BoundModel
    cost: Cost

    @classmethod
    def of(cls, source: Source) -> Self:
        return cls(*Cost().after(partial(bind_checked, source)))

    def fresh(self) -> BoundModel:
        """The model, in a copy that keeps to itself whatever it works out on demand."""
        return replace(self.bound)

    def fit(
        self, method: Method, *, seed: int, label: str, progress: bool | None
    ) -> tuple[FitState, float]:
        """A fit and its CPU seconds. It lacks its model, which a worker need not send back."""
        key = derive_key(seed, label)
        found, cost = self.cost.after(
            lambda: fit_bound(self.fresh(), method, key, seed=seed, label=label, progress=progress)
        )
        return replace(found, seconds=cost.seconds, bound=None), cost.cpu_seconds

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (self.cost.seconds, self.cost.cpu_seconds, self.bound.source)


def failure_reason(error: Exception) -> str:
    """For a table. A method may be the user's own, and raise anything."""
    return str(error) if isinstance(error, BayesuqError) else f"{type(error).__name__}: {error}"


def _in_worker(seconds: float, cpu_seconds: float, source: Source) -> Analysis:
    """Every worker charges the caller's figures, however warm it is itself."""
    here = Analysis.of(source)
    return Analysis(here.bound, Cost(seconds, cpu_seconds, here.cost.programs))
