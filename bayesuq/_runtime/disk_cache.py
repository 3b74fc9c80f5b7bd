"""Keeping compiled code on disk, so that a later process need not compile it again."""

import os
from contextlib import suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from platformdirs import user_cache_dir

from bayesuq._errors import DataError

_MAX_BYTES = 500_000_000


def cache_compilation(directory: str | os.PathLike[str] | None = None) -> Path:
    """Keep all of this process's compiled code on disk, and not bayesuq's alone.

    This turns on JAX's persistent cache. If the folder holds over 500 MB, the entries that were
    used longest ago are deleted first. It holds code that will be run, so let nobody else write
    to it.

    Args:
        directory: By default `$BAYESUQ_CACHE_DIR`, or else `bayesuq` in the user's cache folder.

    Returns:
        The folder that holds the entries, `compiled` inside `directory`.

    Raises:
        DataError: The folder cannot be made, or written to.

    Examples:
        >>> bq.cache_compilation("cache").name
        'compiled'
    """
    folder = cache_folder(directory)
    remedy = "Name another folder, or set BAYESUQ_CACHE_DIR to one."
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(
            f"Cannot keep compiled code in {folder}: {error.strerror}. {remedy}"
        ) from error
    if not os.access(folder, os.W_OK):
        raise DataError(f"Cannot keep compiled code in {folder}: it is read-only. {remedy}")
    prune(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # JAX keeps only programs that took a second by default, and a fit is made of smaller ones.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    # JAX decides at its first compilation whether there is a cache.
    compilation_cache.reset_cache()
    return folder


def cache_folder(directory: str | os.PathLike[str] | None = None) -> Path:
    chosen = directory or os.environ.get("BAYESUQ_CACHE_DIR") or user_cache_dir("bayesuq")
    return Path(chosen).expanduser().absolute() / "compiled"


def prune(folder: Path) -> None:
    """JAX can bound the cache itself, but then reads the whole folder at every compilation."""
    # Another process may be pruning too.
    with suppress(FileNotFoundError):
        entries = [(path.stat(), path) for path in folder.glob("*-cache")]
        excess = sum(status.st_size for status, _ in entries) - _MAX_BYTES
        for status, path in sorted(entries, key=lambda entry: entry[0].st_atime):
            if excess <= 0:
                break
            path.unlink()
            excess -= status.st_size
