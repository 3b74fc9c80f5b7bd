"""The regions that an online tracker has given, each kept until its outcome arrives."""

import hashlib
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesuq._conformal.horizon import Correction
from bayesuq._errors import DataError
from bayesuq._predictive.regions import Region


@dataclass(eq=False)
class _Given:
    """One region: the predictive that it was for, its hash, and its rows that are still open."""

    owner: Any
    region: bytes
    rows: dict[int, Correction]

    def may_be_for(self, predictive: Any) -> bool:
        if isinstance(self.owner, weakref.ref):
            return self.owner() is predictive
        return self.owner is predictive or self.owner is None

    def __getstate__(self) -> dict[str, Any]:
        # A predictive may hold compiled code, so a pickle forgets whose the region was.
        return vars(self) | {"owner": None}


class OpenRegions:
    """Regions by their forecast's numbers. Equal forecasts queue up, and none is ever forgotten."""

    def __init__(self) -> None:
        self._queues: dict[bytes, list[_Given]] = {}

    def add(
        self, predictive: Any, forecast: list[np.ndarray], region: Region, rows: list[Correction]
    ) -> None:
        # An id would not do, since Python gives a freed object's id to the next.
        with suppress(TypeError):
            predictive = weakref.ref(predictive)
        given = _Given(predictive, _name_of(region), dict(enumerate(rows)))
        self._queues.setdefault(_digest(forecast), []).append(given)

    def close(
        self, predictive: Any, forecast: list[np.ndarray], region: Region | None, rows: list[int]
    ) -> dict[int, tuple[Correction, Correction]]:
        """For each of `rows` that is open, the oldest correction that may be meant, and the latest.

        The oldest is closed. Among equal forecasts `region` decides, or else the object itself.
        """
        key = _digest(forecast)
        queue = meant = self._queues.get(key, [])
        if region is not None:
            name = _name_of(region) if isinstance(region, Region) else None
            meant = [given for given in queue if given.region == name]
            if not all(any(row in given.rows for given in meant) for row in rows):
                raise DataError(
                    "region= is not what this tracker gave for this predictive, or it has had "
                    "these outcomes already. Pass the result of tracker.region(predictive) as it "
                    "is, and each outcome once."
                )
        own, found = [given for given in meant if given.may_be_for(predictive)], {}
        for row in rows:
            if open_ := [g for g in own if row in g.rows] or [g for g in meant if row in g.rows]:
                found[row] = open_[0].rows[row], open_[-1].rows[row]
                del open_[0].rows[row]
        self._queues[key] = [given for given in queue if given.rows]
        if not self._queues[key]:
            del self._queues[key]
        return found


def _name_of(region: Region) -> bytes:
    return _digest(array for name, array in vars(region).items() if name != "index")


def _digest(arrays: Iterable[np.ndarray]) -> bytes:
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).digest()
