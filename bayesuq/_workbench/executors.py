"""Sending work to an executor whose workers cannot import the user's code."""

import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from bayesuq._errors import DataError

Tag = TypeVar("Tag")
Result = TypeVar("Result")

# cloudpickle keeps one list of the modules to pickle by value for the whole process.
_lock = threading.Lock()


def check_executor(executor: object) -> None:
    # A Dask client has a `submit` too, but its futures are of another kind.
    if executor is not None and (
        not callable(getattr(executor, "submit", None)) or hasattr(executor, "get_executor")
    ):
        raise DataError(
            "executor must be a concurrent.futures executor, such as client.get_executor() of a "
            f"Dask client; got {executor!r}."
        )


def as_finished(
    jobs: Iterable[tuple[Tag, Callable[[], Result]]], executor: Executor | None
) -> Iterator[tuple[Tag, Callable[[], Result]]]:
    """Each job's tag, and a function that returns its result or raises its error, as jobs end.

    A job travels with the user's code that it needs. Its result must hold no model.
    """
    if executor is None:
        yield from jobs
        return
    futures = {}
    try:
        for tag, job in jobs:
            futures[_submit(executor, job)] = tag
        for future in as_completed(futures):
            # Forgetting a future frees its arrays.
            yield futures.pop(future), future.result
    finally:
        for future in futures:
            future.cancel()


def _submit(executor: Executor, job: Callable[[], Result]) -> Future[Result]:
    try:
        return executor.submit(_Parcel(job))
    except BrokenExecutor as error:  # What it has finished still counts.
        lost: Future[Result] = Future()
        lost.set_exception(error)
        return lost
    except TypeError as error:
        # Dask pickles at once, and wraps the refusal.
        if isinstance(error.__cause__, DataError):
            raise error.__cause__ from None
        raise


@cache
def is_users(module: str, file: str) -> bool:
    """Whether a module is the user's own: neither Python's nor part of an installed package."""
    path, package = Path(file).resolve(), module.partition(".")[0]
    if (
        path.suffix != ".py"
        or package in ("bayesuq", *sys.stdlib_module_names)
        or {"site-packages", "dist-packages"} & set(path.parts)
        or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    ):
        return False
    # An editable installation lies anywhere.
    return not any(metadata.distributions(name=package))


class _Parcel:
    """A job that threads run as it is, and that is pickled by value for other processes."""

    def __init__(self, job: Callable[[], Any]) -> None:
        self._job = job
        self._packed: bytes | None = None

    def __call__(self) -> Any:
        return self._job()

    def __repr__(self) -> str:
        return "bayesuq"  # Dask names its tasks by this.

    def __reduce__(self) -> tuple[Any, ...]:
        # Dask pickles a task several times, and unpickles it on the scheduler, where analysing a
        # model would stall the cluster. So the job stays bytes until it is called.
        self._packed = self._packed or _pack(self._job)
        return partial, (_unpack_and_run, self._packed)


def _pack(job: Callable[[], Any]) -> bytes:
    with _lock:
        registered = cloudpickle.list_registry_pickle_by_value()
        files = {
            module: getattr(module, "__dict__", {}).get("__file__")
            for name, module in list(sys.modules.items())
            if type(module) is type(sys) and module.__name__ == name and name not in registered
        }
        own = [
            m for m, file in files.items() if isinstance(file, str) and is_users(m.__name__, file)
        ]
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(job)
        except Exception as error:  # Pickling runs the code of whatever the model refers to.
            raise DataError(
                f"The model cannot be sent to the executor's workers ({error}). Keep open files, "
                "locks and connections out of the variables that it reads, or drop executor."
            ) from error
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)


def _unpack_and_run(packed: bytes) -> Any:
    return cloudpickle.loads(packed)()
