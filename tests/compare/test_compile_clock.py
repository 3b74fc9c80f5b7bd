from types import SimpleNamespace

from bayesuq._runtime import compile_clock
from bayesuq._runtime.compile_clock import Charge, CompileClock


def test_programs_that_compile_side_by_side_share_the_time(monkeypatch):
    walls, cpus = iter([10, 11, 15, 17]), iter([0, 1, 9, 11])
    time = SimpleNamespace(perf_counter=walls.__next__, process_time=cpus.__next__)
    monkeypatch.setattr(compile_clock, "time", time)
    clock, first, second = CompileClock(), Charge(), Charge()
    with clock.running(first), clock.running(second):
        pass
    assert (first.seconds, second.seconds) == (5, 2)
    assert (first.cpu_seconds, second.cpu_seconds) == (7, 4)
