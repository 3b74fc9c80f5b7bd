"""bayesuq's own executables on disk, so that a restarted kernel does not compile them again.

JAX's persistent cache would serve, but it can only be turned on for the whole process.
"""

import hashlib
import os
import pickle
import platform
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from bayesuq._runtime.compile_clock import Charge
from bayesuq._runtime.disk_cache import cache_folder, prune

# Larger programs hold a model's own large constants.
_MAX_TEXT = 20_000_000
# Earlier releases print false errors about the processor whenever they load an executable.
_QUIET_JAX = (0, 10, 2)


def entry_of(lowered: Any, options: dict[str, Any]) -> Path | None:
    """The file for this program on this kind of machine; `None` if it is not to be kept."""
    is_off = os.environ.get("BAYESUQ_CACHE") == "0" or not jax.config.jax_enable_compilation_cache
    if is_off or jax.config.jax_compilation_cache_dir or jax.__version_info__ < _QUIET_JAX:
        return None
    if (folder := _private(cache_folder())) is None:
        return None
    text = lowered.as_text()
    # JAX can be set to pass constants beside the text, which then does not decide the results.
    if len(text) > _MAX_TEXT or "jax.const" in text:
        return None
    types = jax.tree.leaves((lowered.in_avals, lowered.out_info))
    described = repr((_machine(), os.environ.get("XLA_FLAGS"), options, types)) + text
    return folder / f"{hashlib.sha256(described.encode()).hexdigest()}-cache"


def load(entry: Path, lowered: Any) -> tuple[Any, Charge] | None:
    """The executable, and what it cost to compile. Any fault in the file only means compiling."""
    with suppress(Exception):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            code, *seconds = pickle.loads(stored[32:])
            trees, device = (lowered.in_tree, lowered.out_tree), jax.local_devices()[:1]
            executable = deserialize_and_load(code, *trees, execution_devices=device)
            os.utime(entry)
            return executable, Charge(*seconds)
    return None


def save(entry: Path, executable: Any, charge: Charge) -> None:
    """A full disk, or a backend that cannot write its code, must not stop a fit."""
    with suppress(Exception):
        stored = pickle.dumps((serialize(executable)[0], charge.seconds, charge.cpu_seconds))
        with tempfile.NamedTemporaryFile(dir=entry.parent, suffix="-cache", delete=False) as file:
            file.write(hashlib.sha256(stored).digest() + stored)
        os.replace(file.name, entry)


@cache
def _private(folder: Path) -> Path | None:
    """The folder, if it can be made and nobody else can put code in it."""
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022):
            prune(folder)
            return folder
    return None


@cache
def _machine() -> str:
    """A home folder may be shared by computers whose instructions differ."""
    devices = jax.devices()
    versions = jax.__version__, jaxlib.__version__, devices[0].client.platform_version
    instructions = np.show_config("dicts").get("SIMD Extensions")
    hardware = platform.node(), platform.machine(), devices[0].device_kind, len(devices)
    return repr((versions, platform.python_version(), hardware, instructions))
