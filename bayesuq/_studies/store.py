"""Finished work on disk: a file per key, whole or absent. docs/studies.md gives the format."""

import json
import warnings
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bayesuq._errors import DataError
from bayesuq._posterior.netcdf import writing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class CellFile:
    """What a task returns and the store keeps: JSON, and arrays by name."""

    record: dict[str, Any]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (ignore := self.folder / ".gitignore").exists():
            ignore.write_text("*.npz\n.*.tmp\n.gitignore\n")

    def holds(self, key: str, arrays: Collection[str] = ()) -> bool:
        """Whether the key's file is whole, and has `arrays` unless it records a failure."""
        path = self._path(key)
        if not path.exists():
            return False
        try:
            with zipfile.ZipFile(path) as archive:
                is_whole = archive.testzip() is None
            header = self._header(key)
            version, is_whole = header["format"], is_whole and header["key"] == key
        except Exception:  # Damage can surface as nearly any error of zipfile, NumPy or json.
            version, is_whole = FORMAT_VERSION, False
        if version > FORMAT_VERSION:
            raise DataError(f"{path} needs a newer bayesuq. Upgrade it.")
        if not is_whole:
            warnings.warn(f"{path} is damaged, so its cell will be redone.", stacklevel=2)
            return False
        return header["record"].get("verdict") == "failed" or set(arrays) <= set(header["arrays"])

    def read(self, key: str, *prefixes: str) -> CellFile:
        """The record, with the arrays whose names start with one of `prefixes`."""
        header = self._header(key)
        with np.load(self._path(key)) as file:
            arrays = {
                name: file[f"array_{number}"]
                for number, name in enumerate(header["arrays"])
                if name.startswith(prefixes)
            }
        return CellFile(header["record"], arrays)

    def write(self, key: str, outcome: CellFile) -> None:
        # Names hold the user's text, so the archive's members are numbered instead.
        header = {"format": FORMAT_VERSION, "key": key, "arrays": list(outcome.arrays)}
        text = json.dumps(header | {"record": outcome.record}, default=float)
        arrays: dict[str, Any] = {f"array_{n}": a for n, a in enumerate(outcome.arrays.values())}
        with writing(self._path(key)) as temporary, temporary.open("wb") as file:
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)

    def _header(self, key: str) -> dict[str, Any]:
        with np.load(self._path(key)) as file:
            return json.loads(file["header"].tobytes())

    def _path(self, key: str) -> Path:
        return self.folder / f"{key[:32]}.npz"
