"""From columns to a model's arguments, by rules learnt on the training rows and kept as JSON."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from bayesuq._errors import DataError
from bayesuq._tabular.columns import Column, Kind, parse, require_unit
from bayesuq._tabular.labels import match_labels
from bayesuq._tabular.table import Table, listing

MISSING_LABEL = "(missing)"
MAX_CELLS = 250_000_000  # Two gigabytes of float64.
# Ordinary new rows stay far inside this many training ranges; another unit or a typo does not.
_FAR = 3.0
# That of a balanced indicator. Dividing by a rare one's own would blow it up.
_INDICATOR_SD = 0.5


def natural_order(label: str) -> tuple[Any, ...]:
    """A sort key that puts -2 before -1, 2 before 10, and x2 before x10."""
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", label):
        return (0, float(label))
    parts = re.split(r"([0-9]+)", label.casefold())
    return (1, [int(part) if index % 2 else part for index, part in enumerate(parts)], label)


@dataclass(frozen=True)
class Feature:
    """What the training rows showed of one column.

    Attributes:
        labels: Of a text column, in the order of their codes.
        shares: How often each label occurs.
        has_gaps: Whether numbers were missing, so that the matrix marks where.
    """

    name: str
    kind: Kind
    unit: str = ""
    labels: list[str] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    mean: float = 0.0
    sd: float = 1.0
    low: float = 0.0
    high: float = 0.0
    is_whole: bool = False
    has_gaps: bool = False

    @classmethod
    def learn(cls, column: Column, rows: pd.Index) -> Self:
        values = column.values[rows]
        if column.kind == "text":
            shares = values.fillna(MISSING_LABEL).value_counts(normalize=True)
            labels = sorted(shares.index, key=natural_order)
            return cls(column.name, "text", labels=labels, shares=shares[labels].tolist())
        known = values.dropna().to_numpy() if values.notna().any() else np.zeros(1)
        return cls(
            column.name,
            column.kind,
            column.unit,
            mean=float(known.mean()),
            sd=float(known.std()) if np.ptp(known) else 1.0,
            low=float(known.min()),
            high=float(known.max()),
            is_whole=bool(np.all((known % 1 == 0) & (np.abs(known) < 2**31))),
            has_gaps=bool(values.isna().any()),
        )

    @property
    def headings(self) -> list[str]:
        """The names of this feature's columns in the matrix."""
        if self.kind == "text":
            return [f"{self.name}={self.labels[code]}" for code in self._contrasts]
        return [self.name, f"{self.name}={MISSING_LABEL}"][: 1 + self.has_gaps]

    @property
    def _contrasts(self) -> list[int]:
        # The commonest label is the baseline: a rare one would make all contrasts correlated.
        baseline = int(np.argmax(self.shares))
        return [code for code in range(len(self.labels)) if code != baseline]

    def standardised(self, table: Table, values: pd.Series) -> np.ndarray:
        """(rows, headings), centred. What is unknown gets zeros: the training average."""
        if self.kind != "text":
            scaled = (values.fillna(self.mean) - self.mean) / self.sd
            return np.column_stack([scaled, values.isna() / _INDICATOR_SD][: 1 + self.has_gaps])
        codes = match_labels(values.fillna(MISSING_LABEL), self.labels)
        if (codes < 0).any():
            unseen = values.fillna(MISSING_LABEL)[codes < 0]
            table.note(
                f"No training row has {listing(unseen.unique(), 4)} in {self.name!r}, so "
                f"{len(unseen)} row(s), from {table.line(unseen.index[0])} on, count as the "
                "average category."
            )
        centred = (codes[:, None] == self._contrasts) - np.array(self.shares)[self._contrasts]
        return centred / _INDICATOR_SD * (codes >= 0)[:, None]

    def plain(self, table: Table, values: pd.Series, *, may_grow: bool = False) -> np.ndarray:
        """(rows,): numbers as they are, labels as codes. New labels follow the known ones."""
        if self.kind != "text":
            numbers = values.to_numpy(dtype=float)
            whole = self.is_whole and np.all((numbers % 1 == 0) & (np.abs(numbers) < 2**31))
            return numbers.astype(np.int64) if whole else numbers
        codes = match_labels(values, self.labels).copy()
        unseen = codes < 0
        if unseen.any() and not may_grow:
            raise table.fault(
                values.name,
                pd.Series(unseen, values.index),
                f"is none of the fitted labels, {listing(self.labels, 6)}. Correct it, or fit a "
                "model that takes the number of groups as an argument.",
            )
        if unseen.any():
            new, labels = pd.factorize(values[unseen], sort=True)
            codes[unseen] = len(self.labels) + new
            table.note(f"In {self.name!r}, {listing(labels, 4)} count as new groups.")
        return codes


@dataclass(frozen=True)
class Encoder:
    """Which columns become which of a model's arguments.

    Attributes:
        target_argument: The argument that takes `target`.
        matrix_argument: The argument that takes `inputs` as one standardised matrix, if any.
        named: Arguments that take one column each.
        counts: Arguments that take the number of labels in a column, or of rows for None.
        spelling: How the training file wrote numbers and dates.
    """

    target: Feature
    target_argument: str
    inputs: list[Feature]
    matrix_argument: str | None
    named: dict[str, Feature]
    counts: dict[str, str | None]
    spelling: dict[str, str]

    @property
    def features(self) -> list[Feature]:
        """Every column that a prediction needs."""
        return [*self.inputs, *self.named.values()]

    @property
    def headings(self) -> list[str]:
        return [heading for feature in self.inputs for heading in feature.headings]

    @property
    def steps(self) -> np.ndarray:
        """(headings,) how far a column's own value moves when the matrix moves by one."""
        return np.array(
            [
                feature.sd if heading == feature.name else _INDICATOR_SD
                for feature in self.inputs
                for heading in feature.headings
            ]
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        features: dict[str, Any] = {
            "target": Feature(**saved["target"]),
            "inputs": [Feature(**feature) for feature in saved["inputs"]],
            "named": {name: Feature(**feature) for name, feature in saved["named"].items()},
        }
        return cls(**{**saved, **features})

    def read(self, table: Table) -> dict[str, Column]:
        """The input columns of a new file, under their training names."""
        table.usual = self.spelling
        names = [table.require(feature.name, "an input of the fit") for feature in self.features]
        columns = {}
        for feature, name in zip(self.features, names, strict=True):
            column = columns[feature.name] = parse(table, name, feature.kind)
            require_unit(table, column, feature.unit)
            reach = _FAR * (feature.high - feature.low)
            if feature.kind != "text" and reach:
                far = (column.values < feature.low - reach) | (column.values > feature.high + reach)
                if far.any():
                    complaint = "is far outside the training rows. Check its unit."
                    table.note(str(table.fault(name, far, complaint)))
        return columns

    def known_rows(
        self, table: Table, columns: Mapping[str, Column], rows: pd.Index, missing: str
    ) -> pd.Index:
        """Those of a new file's `rows` that the policy `missing` allows, given their labels.

        The fit knows nothing of a label that it never saw, so that counts as a missing value.
        """
        for feature in self.inputs:
            if feature.kind != "text" or missing == "fill":
                continue
            column = columns[feature.name]
            unseen = pd.Series(match_labels(column.values[rows], feature.labels) < 0, rows)
            if not unseen.any():
                continue
            complaint = f"is none of the fitted labels, {listing(feature.labels, 6)}."
            if missing == "refuse" or unseen.all():
                drop = "" if unseen.all() else "--missing drop to leave such rows out, or "
                remedy = f"Correct it, or pass {drop}--missing fill to take the average category."
                raise table.fault(column.name, unseen, f"{complaint} {remedy}")
            table.note(str(table.fault(column.name, unseen, f"{complaint} Left such rows out.")))
            rows = rows[~unseen]
        return rows

    def encode(self, table: Table, columns: Mapping[str, Column], rows: pd.Index) -> dict[str, Any]:
        """The model's arguments for `rows`; the target too, if `columns` holds it."""
        values = {name: column.values[rows].rename(column.name) for name, column in columns.items()}
        arguments: dict[str, Any] = {}
        if self.matrix_argument:
            if len(rows) * len(self.headings) > MAX_CELLS:
                raise DataError(
                    f"{len(rows):,} rows by {len(self.headings):,} encoded columns exceed the "
                    f"limit of {MAX_CELLS:,} cells. Use fewer rows at a time, or --ignore the "
                    "columns with most categories."
                )
            blocks = [feature.standardised(table, values[feature.name]) for feature in self.inputs]
            arguments[self.matrix_argument] = np.hstack(blocks)
        sizes = {None: len(rows), self.target.name: len(self.target.labels)}
        for argument, feature in self.named.items():
            may_grow = feature.name in self.counts.values()
            arguments[argument] = feature.plain(table, values[feature.name], may_grow=may_grow)
            if may_grow:
                sizes[feature.name] = max(len(feature.labels), int(arguments[argument].max()) + 1)
        arguments |= {argument: sizes[counted] for argument, counted in self.counts.items()}
        if self.target.name in values:
            arguments[self.target_argument] = self.target.plain(table, values[self.target.name])
        return arguments
