"""Where a command's fits run, and whether their compiled code is kept."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress

from bayesuq._commands.settings import Cluster
from bayesuq._commands.terminal import say, warn
from bayesuq._errors import DataError
from bayesuq._runtime.disk_cache import cache_compilation


def keep_compiled_code(wanted: bool) -> None:
    try:
        if wanted:
            cache_compilation()
        else:  # Local workers inherit it.
            os.environ["BAYESUQ_CACHE"] = "0"
    except DataError as error:
        warn(f"{error} Going on without a cache.")


@contextmanager
def connected(cluster: Cluster) -> Iterator[Executor | None]:
    """The executor that the options ask for, if any."""
    if not (cluster.scheduler or cluster.workers):
        yield None
        return
    try:
        from distributed import Client, LocalCluster
    except ImportError as error:
        raise DataError(
            "--scheduler and --workers need Dask. Install bayesuq with its extra [distributed]."
        ) from error
    with ExitStack() as stack:
        if cluster.scheduler:
            try:
                client = stack.enter_context(Client(cluster.scheduler, timeout=10))
            except (OSError, ValueError) as error:
                raise DataError(
                    f"No Dask scheduler answers at {cluster.scheduler!r}. Give the address that "
                    "`dask scheduler` prints, such as tcp://127.0.0.1:8786."
                ) from error
            if not client.nthreads():
                say("The cluster has no workers yet. Waiting for one.")
        else:
            local = LocalCluster(
                n_workers=cluster.workers,
                # A fit has threads of its own, and CPU time is counted by process.
                threads_per_worker=1,
                memory_limit=0,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
            client = stack.enter_context(Client(stack.enter_context(local)))
            if cluster.cache:
                client.register_worker_callbacks(_keep_compiled_code_quietly)
        yield client.get_executor()


def _keep_compiled_code_quietly() -> None:
    # The command has warned already.
    with suppress(DataError):
        cache_compilation()
