"""The output folder. A study replaces and removes only files that are as it wrote them."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from bayesuq._errors import DataError
from bayesuq._posterior.netcdf import writing

_MANIFEST = ".written.json"


def check_folder(out: Path, names: Iterable[str]) -> None:
    """Refuse a folder that cannot be written, or where one of `names` is somebody else's file."""
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise DataError(
            f"Cannot write into {nearest}: {error.strerror}. Choose another folder for the output."
        ) from error
    written = _written(out)
    for name in names:
        if (out / name).exists() and not _is_ours(out / name, written.get(name, [])):
            raise DataError(
                f"{out / name} would be replaced, but the study did not write it, or it has been "
                "edited since. Move it away, or choose another folder for the output. Remarks of "
                "your own go in the study file's note."
            )


def write_folder(out: Path, files: Mapping[str, bytes]) -> None:
    check_folder(out, files)
    old, new = _written(out), {name: [_hash(data)] for name, data in files.items()}
    # Until the end either version of a file is ours, so that a killed run blocks no later one.
    _save(out, {name: old.get(name, []) + new.get(name, []) for name in old | new})
    for name, data in files.items():
        (out / name).parent.mkdir(exist_ok=True)
        with writing(out / name) as temporary:
            temporary.write_bytes(data)
    for path in (out / "figures").glob("*"):
        name = f"figures/{path.name}"
        if name not in new and _is_ours(path, old.get(name, [])):
            path.unlink()
    _save(out, new)


def _written(out: Path) -> dict[str, list[str]]:
    path = out / _MANIFEST
    try:
        return dict(json.loads(path.read_bytes())["files"]) if path.exists() else {}
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"{path} is damaged, so the study cannot tell which files it wrote. Remove it, and the "
            "outputs beside it; keep the folder cells."
        ) from error


def _save(out: Path, files: Mapping[str, list[str]]) -> None:
    with writing(out / _MANIFEST) as temporary:
        temporary.write_text(json.dumps({"format": 1, "files": files}, indent=1) + "\n")


def _is_ours(path: Path, hashes: list[str]) -> bool:
    return path.is_file() and _hash(path.read_bytes()) in hashes


def _hash(data: bytes) -> str:
    # Git may change line endings at checkout.
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()[:16]
