"""Options that several commands share."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Reading:
    """Which table to read, and how."""

    data: str
    encoding: str
    decimal: str | None
    date_order: str | None
    missing: str | None


@dataclass(frozen=True)
class Modelling:
    """What to predict, from which columns, by which model."""

    target: str | None
    model: str
    likelihood: Any
    ignore: list[str]
    categorical: list[str]
    seed: int

    @property
    def sampler(self) -> str:
        """The method to trust by default. On a network NUTS hits its depth cap for minutes."""
        return "mclmc" if self.model == "mlp" else "nuts"
