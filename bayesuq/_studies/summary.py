"""From saved cells to tidy tables: a row per cell, and means with their errors over runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from bayesuq._report.columns import COLUMNS, COSTS, DISTANCES, OF_THE_FIT, of_kind, with_errors
from bayesuq._report.results import in_units, influence, mean_and_error
from bayesuq._report.tolerances import (
    PREDICTIONS,
    matches_predictions,
    matches_reference,
    worst_standing,
)
from bayesuq._studies.plan import Group, StudyPlan
from bayesuq._studies.store import Store

INDEX = ["dataset", "test", "model", "method"]
VERDICTS = ["ok", "unchecked", "bad", "failed"]
WRONG_MEAN, WRONG_SD = 0.5, 1.5
_FALSE_ALARM_RATE = 0.05
_NEAR_FLOOR = 1.5

Entry = tuple[str, str, str, str]


@dataclass(frozen=True)
class Summary:
    """A finished study. An entry is one value of `INDEX`."""

    plan: StudyPlan
    store: Store

    @cached_property
    def records(self) -> dict[tuple[Group, str], dict[str, Any]]:
        """Each cell's record, by group and method, with its distances."""
        records = {}
        for group in self.plan.groups:
            for method, key in group.keys.items():
                records[group, method] = record = self.store.read(key).record
                if group.distance_keys:
                    distances = self.store.read(group.distance_keys[method]).record
                    record["notes"] += distances["notes"]
                    for test, columns in distances["tests"].items():
                        record["tests"][test] |= columns
        return records

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row per cell and test set, in the target's own units."""
        table = pd.concat(map(self._group_table, self.plan.groups), ignore_index=True)
        if "nll" in table:
            table["log_likelihood"], table["log_likelihood_se"] = (
                -table["nll"],
                table.get("nll_se", np.nan),
            )
        names = [*INDEX, self.plan.unit, "verdict", *with_errors(COLUMNS), "wrong", "reason"]
        return table[[name for name in names if name in table]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per entry: verdict counts, and each column's mean, error, floor and count."""
        rows = {}
        for entry, runs in self._runs.items():
            row: dict[str, Any] = {"runs": len(runs)}
            row |= {verdict: int((runs["verdict"] == verdict).sum()) for verdict in VERDICTS}
            for name in (name for name in COLUMNS if name in runs):
                values = runs[name].dropna().to_numpy()
                if name == "rewrites":
                    kinds = "; ".join(dict.fromkeys(values))
                    row |= {name: kinds or np.nan, f"{name}_runs": len(values)}
                    continue
                if COLUMNS[name].kind == "verdict":
                    word = worst_standing(values) or np.nan
                    row |= {name: word, f"{name}_runs": int((values == word).sum())}
                    continue
                mean, error = mean_and_error(values) if len(values) else (np.nan, np.nan)
                if len(runs) == 1 and f"{name}_se" in runs:
                    error = runs[f"{name}_se"].iloc[0]
                elif self.plan.unit == "split" and self._rests_on_same_rows(entry, name):
                    # Such splits cannot show how other rows would score.
                    over_rows = runs[f"{name}_se"].mean() if f"{name}_se" in runs else np.nan
                    error = np.hypot(error, over_rows)
                # Ratios of 1/2 and 2 are both wrong, and must not average to about 1.
                if name == "sd_ratio" and len(values):
                    with np.errstate(divide="ignore"):
                        mean, error = values[np.argmax(np.abs(np.log(values)))], np.nan
                row |= {name: mean, f"{name}_se": error, f"{name}_runs": len(values)}
                if f"{name}_floor" in runs:
                    row[f"{name}_floor"] = runs[f"{name}_floor"].mean()
            rows[entry] = row
        index = pd.MultiIndex.from_tuples(list(rows), names=INDEX)
        return pd.DataFrame(list(rows.values()), index)

    @cached_property
    def shown(self) -> list[str]:
        """The columns to show: those asked for that have a value."""
        names = dict.fromkeys(self.plan.columns or (n for n in COLUMNS if COLUMNS[n].is_main))
        return [name for name in names if name in self.table and self.table[name].notna().any()]

    @cached_property
    def measures(self) -> list[str]:
        """The shown columns that are numbers, costs aside."""
        return [name for name in self.shown if name not in of_kind("verdict", "cost")]

    @cached_property
    def blocks(self) -> dict[tuple[str, str], dict[Entry, dict[str, Any]]]:
        """The rows of `table` by data set and test set."""
        blocks: dict[tuple[str, str], dict[Entry, dict[str, Any]]] = {}
        for entry, row in self.table.to_dict("index").items():
            blocks.setdefault(entry[:2], {})[entry] = row
        return blocks

    def tests(self, dataset: str) -> list[str]:
        return [test for name, test in self.blocks if name == dataset]

    def first_block(self, dataset: str) -> dict[Entry, dict[str, Any]]:
        return self.blocks[dataset, self.tests(dataset)[0]]

    def scores(self, dataset: str) -> list[str]:
        """The measures that have a value on a data set."""
        rows = [row for test in self.tests(dataset) for row in self.blocks[dataset, test].values()]
        return [name for name in self.measures if any(row[f"{name}_runs"] for row in rows)]

    def sizes(self, entry: Entry) -> dict[str, Any]:
        """The numbers of rows in an entry's first run."""
        return self.records[self._groups[entry[0], entry[2]][0], entry[3]]["sizes"]

    def count_test_sets(self, entry: Entry) -> int:
        """Among an entry's runs. Seeds share one, as do the splits of a series."""
        return len({group.test_digest for group in self._groups[entry[0], entry[2]]})

    def label(self, entry: Entry) -> str:
        """The method and the model, or just the one in which a data set's entries differ."""
        block = self.blocks[entry[:2]]
        if len({other[2] for other in block}) == 1:
            return entry[3]
        return entry[2] if len({other[3] for other in block}) == 1 else f"{entry[2]}: {entry[3]}"

    def contests(self, block: tuple[str, str], name: str) -> Iterator[tuple[list[Entry], bool]]:
        """Entries that can be compared, best first, and whether the best stands apart.

        Models are compared only if they observe the same outcomes, and never by their distances,
        since each has its own reference.
        """
        contests: dict[Any, list[Entry]] = {}
        for entry, row in self.blocks[block].items():
            is_distance = name in DISTANCES
            is_reference = entry[3] == self.plan.reference_on(entry[0])
            if row[f"{name}_runs"] and not (is_distance and is_reference):
                first = self._groups[entry[0], entry[2]][0]
                outcomes = self.records[first, entry[3]]["outcomes"].get(entry[1])
                contests.setdefault(entry[2] if is_distance else outcomes, []).append(entry)
        for entries in contests.values() if COLUMNS[name].sign else ():
            entries.sort(key=lambda entry: COLUMNS[name].sign * self.blocks[block][entry][name])
            best, *others = entries
            row = self.blocks[block][best]
            # A mean over the runs that happened to succeed is no win.
            is_whole = bool(others) and row[f"{name}_runs"] == row["runs"]
            # Rows cannot show the Monte Carlo error that all of a fit's distances share.
            is_whole = is_whole and not is_near_floor(self.blocks[block][others[0]], name)
            yield entries, is_whole and all(self._beats(best, other, name) for other in others)

    @cached_property
    def bold(self) -> set[tuple[Entry, str]]:
        return {
            (entries[0], name)
            for block in self.blocks
            for name in self.shown
            for entries, is_apart in self.contests(block, name)
            if is_apart
        }

    @cached_property
    def fits(self) -> pd.DataFrame:
        """A row per cell."""
        return self.cells.drop_duplicates(["dataset", "model", "method", self.plan.unit])

    @cached_property
    def _runs(self) -> dict[Entry, pd.DataFrame]:
        grouped = self.cells.set_index(self.plan.unit).groupby(INDEX, sort=False)
        return dict(iter(grouped))

    @cached_property
    def _groups(self) -> dict[tuple[str, str], list[Group]]:
        groups: dict[tuple[str, str], list[Group]] = {}
        for group in self.plan.groups:
            groups.setdefault((group.dataset, group.model), []).append(group)
        return groups

    def _group_table(self, group: Group) -> pd.DataFrame:
        reference, rows = self.plan.reference_on(group.dataset), []
        base: dict[str, Any] = (
            self.records[group, reference] if reference else {"verdict": "ok", "tests": {}}
        )
        trust = base["verdict"]
        for method in group.keys:
            record = self.records[group, method]
            for test, columns in record["tests"].items():
                row = dict(zip(INDEX, (group.dataset, test, group.model, method), strict=True))
                row |= {self.plan.unit: group.run} | columns
                row |= {name: record[name] for name in ("verdict", "reason")}
                if record["verdict"] != "failed":
                    row |= {name: record[name] for name in COSTS}
                if record.get("rewrites"):
                    row["rewrites"] = record["rewrites"]
                if group.distance_keys and method != reference:
                    row["matches_reference"] = matches_reference(row | {"reference_verdict": trust})
                    if any(name in columns for name in PREDICTIONS):
                        own = base | base["tests"].get(test, {})
                        row["matches_predictions"] = matches_predictions(row, own)
                if "mean_error" in columns and trust == "ok" and method != reference:
                    is_close = 1 / WRONG_SD <= columns["sd_ratio"] <= WRONG_SD
                    row["wrong"] = not (is_close and columns["mean_error"] <= WRONG_MEAN)
                rows.append(row)
        return in_units(pd.DataFrame(rows), group.split.target_scale)

    def _rests_on_same_rows(self, entry: Entry, name: str) -> bool:
        return name not in OF_THE_FIT and self.count_test_sets(entry) == 1

    def _beats(self, best: Entry, other: Entry, name: str) -> bool:
        """Whether a paired t test finds `best` better: over runs, and over rows of a lone split."""
        gaps = COLUMNS[name].sign * (self._runs[other][name] - self._runs[best][name])
        gaps, groups = gaps.dropna().to_numpy(), self._groups[best[0], best[2]]
        # Pairing can resolve even the Monte Carlo noise between two fits of one method.
        if not len(gaps) or gaps.mean() < self.blocks[best[:2]][best][f"{name}_se"] / 10:
            return False
        if (
            self.plan.unit == "split"
            and len(groups) > 1
            and not self._rests_on_same_rows(best, name)
        ):
            # Splits share rows, so their scores are correlated (Nadeau and Bengio 2003).
            sizes = self.sizes(best)
            return _is_positive(gaps, sizes["test"].get(best[1], 0) / (sizes["train"] or np.inf))
        if len(groups) > 1 and not _is_positive(gaps):
            return False
        behind = "nll" if name == "log_likelihood" else name
        ours, theirs = self._rows(best, behind), self._rows(other, behind)
        if ours is not None and theirs is not None:
            return _is_positive(COLUMNS[behind].sign * (theirs - ours))
        if f"{name}_se" not in self.cells:
            # Without a test over rows, as in a series, seeds alone do not show a score is better.
            return len(groups) > 1 and name in OF_THE_FIT
        # The rows are not kept, but a paired error is at most the sum of the two errors.
        bound = sum(self._runs[entry][f"{name}_se"].mean() for entry in (best, other))
        rows = self.sizes(best)["test"].get(best[1], 0)
        return bool(gaps.mean() > stats.t.isf(_FALSE_ALARM_RATE / 2, rows - 1) * bound)

    def _rows(self, entry: Entry, name: str) -> np.ndarray | None:
        """Each test row's part in a column, averaged over seeds."""
        array = f"rows/{name}/{entry[1]}"
        groups = self._groups[entry[0], entry[2]]
        saved = (self.store.read(group.keys[entry[3]], array).arrays for group in groups)
        found = [influence(name, arrays[array]) for arrays in saved if array in arrays]
        return np.mean(found, axis=0) if found else None


def is_near_floor(row: dict[str, Any], name: str) -> bool:
    """Whether a distance is about what an exact method with as many draws would show."""
    if name not in DISTANCES:
        return False
    perfect = 1.0 if name == "agreement" else 0.0
    return abs(row[name] - perfect) <= _NEAR_FLOOR * abs(row.get(f"{name}_floor", np.nan) - perfect)


def _is_positive(gaps: np.ndarray, overlap: float = 0.0) -> bool:
    if len(gaps) < 2:
        return False
    mean, error = mean_and_error(gaps)
    critical = stats.t.isf(_FALSE_ALARM_RATE / 2, len(gaps) - 1)
    return bool(mean > critical * error * np.sqrt(1 + len(gaps) * overlap))
