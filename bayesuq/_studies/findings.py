"""What a study found, in sentences."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np

from bayesuq._report.columns import COLUMNS, DISTANCES, OF_THE_FIT
from bayesuq._report.formatting import cell, number
from bayesuq._report.tolerances import predictions_converged
from bayesuq._studies.summary import Entry, Summary, is_near_floor
from bayesuq._tabular.table import listing

_KINDS_OF_REGION = {
    "coverage": "credible regions",
    "conformal_coverage": "split conformal regions",
    "conformal_bayes_coverage": "conformal Bayes regions",
}
_MOST_NAMED = 4


def findings(summary: Summary) -> list[str]:
    sentences = [_counts(summary), *_reference(summary), *_audit(summary)]
    for dataset in summary.plan.datasets:
        tests = summary.tests(dataset)
        for test in dict.fromkeys((tests[0], tests[-1])):
            found = [*_rankings(summary, dataset, test), *_coverage(summary, dataset, test)]
            if found:
                place = f"{dataset}, {test}" if test else dataset
                sentences.append(f"On {place}: {' '.join(found)}")
    return sentences


def remarks(summary: Summary) -> list[str]:
    """Why fits failed or were bad, and what could not be measured; once for each kind of case."""
    cases: dict[tuple[str, str], tuple[str, list[str], list[str]]] = {}
    for (group, method), record in summary.records.items():
        texts = [("", note) for note in dict.fromkeys(record["notes"])]
        if record["verdict"] in ("bad", "failed"):
            texts.append((record["verdict"], record["reason"]))
        for kind, text in texts:
            case = (method, kind) if kind == "bad" else (re.sub(r"\d[\d.,e+-]*", "", text), kind)
            _, methods, datasets = cases.setdefault(case, (text, [], []))
            is_shared = len({other[2] for other in summary.first_block(group.dataset)}) > 1
            methods.append(f"{group.model}: {method}" if is_shared else method)
            datasets.append(group.dataset)
    sentences = []
    for (_, kind), (text, methods, datasets) in cases.items():
        who, where = (", ".join(dict.fromkeys(names)) for names in (methods, datasets))
        count = f"{len(methods)} {kind or 'of the'} fits; the first" if methods[1:] else kind
        sentences.append(f"{who} on {where}{f' ({count})' if count else ''}: {text}")
    unmeasured = [name for name in summary.plan.columns or () if name not in summary.shown]
    return sentences + [f"No cell has a value for {listing(unmeasured)}."] * bool(unmeasured)


def _counts(summary: Summary) -> str:
    counts = summary.fits["verdict"].value_counts()
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return f"Verdicts on the study's fits: {verdicts}."


def _reference(summary: Summary) -> Iterator[str]:
    found: dict[str, list[dict[str, Any]]] = {}
    for (group, method), record in summary.records.items():
        if method == summary.plan.reference_on(group.dataset):
            found.setdefault(method, []).append(record)
    for reference, records in found.items():
        if doubtful := sum(record["verdict"] != "ok" for record in records):
            yield (
                f"The reference, {reference}, is not ok in {doubtful} of {len(records)} fits. "
                "There a distance from it need not be a distance from the posterior, and no "
                "verdict is judged against it."
            )
            if all(map(predictions_converged, records)):
                yield "Its predictions have converged, so matches_predictions is decided."


def _audit(summary: Summary) -> Iterator[str]:
    if "wrong" not in summary.fits:
        return
    fits = summary.fits.dropna(subset="wrong")
    wrong = fits["wrong"].astype(bool)
    ok, bad, unchecked = (fits["verdict"] == verdict for verdict in ("ok", "bad", "unchecked"))
    text = f"Against the reference, {wrong.sum()} of {len(fits)} fits are wrong."
    if (ok | bad).any():
        right = (ok & ~wrong).sum() + (bad & wrong).sum()
        text += f" The verdict was right for {right} of the {(ok | bad).sum()} that were ok or bad."
    if (bad & ~wrong).any():
        text += f" It was bad for {(bad & ~wrong).sum()} whose means and sds were close."
    if unchecked.any():
        text += f" Wrong among the {unchecked.sum()} unchecked: {(unchecked & wrong).sum()}."
    yield text
    missed = [
        f"{fit['method']} with {fit['model']} on {fit['dataset']}, {summary.plan.unit} "
        f"{fit[summary.plan.unit]} (mean error {number(fit['mean_error'], 2)}, sd ratio "
        f"{number(fit['sd_ratio'])})"
        for fit in fits[ok & wrong].to_dict("records")
    ]
    yield f"Wrong, yet ok: {'; '.join(missed)}." if missed else "No wrong fit was ok."


def _rankings(summary: Summary, dataset: str, test: str) -> Iterator[str]:
    """Who is best on the first score, and who is closest by the first distance."""
    block = summary.blocks[dataset, test]
    ranked = [name for name in summary.scores(dataset) if COLUMNS[name].sign]
    if test != summary.tests(dataset)[0]:
        ranked = [name for name in ranked if name not in OF_THE_FIT]
    scores = [name for name in ranked if name not in DISTANCES]
    for name in scores[:1] + [name for name in ranked if name in DISTANCES][:1]:
        heading = COLUMNS[name].heading
        heading = heading if heading[1].isupper() else heading[0].lower() + heading[1:]
        contests = list(summary.contests((dataset, test), name))
        for entries, is_apart in (contest for contest in contests if len(contest[0]) > 1):
            models = ", ".join(dict.fromkeys(entry[2] for entry in entries))
            opening = f"With {models}, the" if len(contests) > 1 else "The"
            best, second, *_, last = (_scored(summary, e, name) for e in (*entries, entries[-1]))
            # An order among distances that an exact method would also show is noise.
            exact = len(list(takewhile(bool, (is_near_floor(block[e], name) for e in entries))))
            if exact > 1:
                close = ", ".join(map(summary.label, entries[:exact]))
                rest = f"; the worst is {last}" * (exact < len(entries))
                yield f"{opening} {heading} is near its floor for {close}{rest}."
                continue
            rest = f", then {second}" + f"; the worst is {last}" * (len(entries) > 2)
            yield f"{opening} best {heading} is that of {best}{rest}."
            if is_apart:
                yield "A paired test separates the best from all others."
            elif np.isfinite(block[entries[0]][f"{name}_se"]):
                yield "The best is not shown to differ from all others."


def _scored(summary: Summary, entry: Entry, name: str) -> str:
    row = summary.blocks[entry[:2]][entry]
    share = "" if row["bad"] == row["runs"] else f" in {row['bad']} of {row['runs']}"
    return (
        f"{summary.label(entry)} ({cell(row, name)[0]}{f'; verdict bad{share}' * bool(row['bad'])})"
    )


def _coverage(summary: Summary, dataset: str, test: str) -> Iterator[str]:
    level = summary.plan.file.level
    for name, regions in _KINDS_OF_REGION.items():
        if name not in summary.shown:
            continue
        rows = {e: row for e, row in summary.blocks[dataset, test].items() if row[f"{name}_runs"]}
        short = [
            f"{summary.label(entry)} ({cell(row, name)[0]})"
            for entry, row in rows.items()
            if row[name] + 2 * np.maximum(row[f"{name}_se"], _row_noise(summary, entry)) < level
        ]
        if short:
            more = f" and {len(short) - _MOST_NAMED} more" * (len(short) > _MOST_NAMED)
            yield (
                f"The {regions} of {', '.join(short[:_MOST_NAMED])}{more} cover less than "
                f"{level:g} by over two standard errors."
            )
        elif rows:
            ends = (number(pick(row[name] for row in rows.values())) for pick in (min, max))
            yield f"The {regions} cover {' to '.join(dict.fromkeys(ends))}."


def _row_noise(summary: Summary, entry: Entry) -> float:
    """The least standard error of a coverage: a few runs can agree by chance, or share rows."""
    level, rows = summary.plan.file.level, summary.sizes(entry)["test"].get(entry[1], 1)
    return np.sqrt(level * (1 - level) / (rows * summary.count_test_sets(entry)))
