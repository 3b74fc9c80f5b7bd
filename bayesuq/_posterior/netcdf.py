"""Versioned netCDF files, written atomically. docs/saving.md describes the format."""

import os
import platform
import re
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from bayesuq._errors import DataError

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
# The writer's machine and process, which tell a later save whether the file is still wanted.
_TEMPORARY = re.compile(r"\.bayesuq-([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{32}\.tmp")
_LONGEST_SAVE_SECONDS = 24 * 3600


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is whole."""
    final = Path(path).expanduser().resolve()
    machine = f"{zlib.crc32(platform.node().encode()):08x}"
    temporary = final.with_name(f".bayesuq-{machine}-{os.getpid()}-{uuid.uuid4().hex}.tmp")
    _remove_abandoned(final.parent, machine)
    try:
        temporary.touch()
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if final.is_file():
                temporary.chmod(final.stat().st_mode)
            temporary.replace(final)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror or error}. Choose a file in a folder that "
            "exists and has room."
        ) from error


def _remove_abandoned(folder: Path, machine: str) -> None:
    """Remove the temporary files of saves that were killed."""
    for file in folder.glob(".bayesuq-*.tmp"):
        if writer := _TEMPORARY.fullmatch(file.name):
            with suppress(OSError):  # Another save has removed it, or it is another user's.
                is_old = time.time() - file.stat().st_mtime > _LONGEST_SAVE_SECONDS
                if is_old or (writer[1] == machine and _has_ended(int(writer[2]))):
                    file.unlink()


def _has_ended(process: int) -> bool:
    if os.name != "posix":  # On Windows, signal 0 is no mere question.
        return False
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


def save_tree(tree: "xarray.DataTree", path: str | os.PathLike[str], kind: str) -> None:
    tree.attrs.update(
        bayesuq_format=FORMAT_VERSION, bayesuq_kind=kind, bayesuq_version=version("bayesuq")
    )
    # Checksums turn a damaged array into an error instead of other numbers.
    encoding = {
        node.path: {
            name: {"fletcher32": True}
            for name, array in node.data_vars.items()
            if array.ndim and array.size and array.dtype.kind in "bif"
        }
        for node in tree.subtree
    }
    with writing(path) as temporary:
        tree.to_netcdf(temporary, engine="h5netcdf", encoding=encoding)


def open_tree(path: str | os.PathLike[str]) -> tuple[str, "xarray.DataTree"]:
    """The kind of object that a file holds, and its content, in memory."""
    import xarray

    file = Path(path).expanduser()
    if not file.is_file():
        raise DataError(f"There is no file {path}.")
    try:
        with xarray.open_datatree(file, engine="h5netcdf") as opened:
            tree = opened.load()
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        raise DataError(
            f"{path} is not a saved bayesuq file, or it is truncated or damaged ({error}). "
            "Check the path; or restore the file from a copy, or fit and save again."
        ) from error
    found = tree.attrs.get("bayesuq_format")
    if found is None:
        raise DataError(f"{path} was not saved by bayesuq. Open it with xarray or ArviZ.")
    if found != FORMAT_VERSION:
        raise DataError(
            f"{path} has format version {found}, from a newer bayesuq "
            f"({tree.attrs.get('bayesuq_version')}); this one reads version {FORMAT_VERSION}. "
            "Upgrade bayesuq."
        )
    return str(tree.attrs["bayesuq_kind"]), tree
