"""The time that compilation takes, shared out among programs that compile side by side."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Charge:
    """One program's share of wall and CPU seconds."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def less(self, other: "Charge") -> "Charge":
        wall, cpu = self.seconds - other.seconds, self.cpu_seconds - other.cpu_seconds
        return Charge(max(wall, 0), max(cpu, 0))


class CompileClock:
    """Splits each moment evenly among the charges that run, so that their sum counts it once.

    A thread's own CPU time would miss what XLA does on threads of its own.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: list[Charge] = []
        self._wall = self._cpu = 0.0

    @contextmanager
    def running(self, charge: Charge) -> Iterator[None]:
        with self._lock:
            self._settle()
            self._running.append(charge)
        try:
            yield
        finally:
            with self._lock:
                self._settle()
                self._running.remove(charge)

    def _settle(self) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        for charge in self._running:
            charge.seconds += (wall - self._wall) / len(self._running)
            charge.cpu_seconds += (cpu - self._cpu) / len(self._running)
        self._wall, self._cpu = wall, cpu
