"""A study's tables as text, before they are set in Markdown, HTML or LaTeX."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bayesuq._report.columns import COLUMNS, COSTS, DISTANCES, OF_THE_FIT, explain, of_kind
from bayesuq._report.formatting import MISSING, cell
from bayesuq._report.tables import Text, TextTable
from bayesuq._studies.summary import VERDICTS, WRONG_MEAN, WRONG_SD, Entry, Summary


def result_tables(summary: Summary) -> list[TextTable]:
    tables = [*_audit(summary), *_overview(summary)]
    return tables + [_block_table(summary, *block) for block in summary.blocks]


def legend(summary: Summary) -> list[str]:
    """How to read the tables."""
    plan, shown = summary.plan, set(summary.shown)
    sentences = [
        "Bold marks the best value only where a paired t test at 5% separates it from every other "
        "row: over splits, allowing for the rows that they share, and on one split over test rows. "
        "Distances near their floors get none. Failed runs are counted beside the scores and left "
        "out of the means."
    ]
    references = dict.fromkeys(
        plan.reference_on(name) or "the stored draws" for name in plan.datasets
    )
    meanings = {
        f"Distances are from the reference, {' or '.join(references)}.": DISTANCES,
        explain(summary.shown): shown,
        "Of several runs, sd ratio is that of the worst.": ["sd_ratio"],
        f"Regions aim at {100 * plan.file.level:g}%.": of_kind("region"),
        "Costs are per fit, with the compilation of all code that the fit used.": COSTS,
    }
    sentences.append(" ".join(text for text, names in meanings.items() if shown & set(names)))
    sentences += [f"† {row.label}: {row.source}" for row in plan.published]
    return [sentence for sentence in sentences if sentence]


def _text(summary: Summary, entry: Entry, name: str) -> Text:
    row = summary.blocks[entry[:2]][entry]
    (text, floor), count = cell(row, name), row[f"{name}_runs"]
    asides = [f"floor {floor}"] * bool(floor)
    asides += [f"{count} of {row['runs']}"] * (0 < count < row["runs"])
    return Text(text, "; ".join(asides), (entry, name) in summary.bold)


def _verdicts(rows: Sequence[Mapping[str, Any]]) -> Text:
    counts = {verdict: sum(row[verdict] for row in rows) for verdict in VERDICTS}
    if sum(counts.values()) == 1:
        return Text(max(counts, key=counts.__getitem__))
    return Text(", ".join(f"{count} {verdict}" for verdict, count in counts.items() if count))


def _spread(summary: Summary, runs: set[int]) -> str:
    unit = summary.plan.unit
    if runs == {1}:
        return f"One {unit}, so ± is one standard error over test rows."
    counts = " or ".join(map(str, sorted(runs - {1})))
    text = f"Mean ± standard error over {counts} {unit}s"
    text += ", on one split." if unit == "seed" else "."
    return text + " With one split, the error is over test rows." * (1 in runs)


def _published(summary: Summary, places: Sequence[tuple[str, str]]) -> Iterator[list[Text]]:
    """A row for each publication with a figure at one of the (data set, column) places."""
    for row in summary.plan.published:
        values = [row.values.get(name, {}).get(dataset) for dataset, name in places]
        if any(item is not None for item in values):
            texts = (MISSING if item is None else f"{item:g}" for item in values)
            yield [Text(f"{row.label} †"), Text("published"), *map(Text, texts)]


def _block_table(summary: Summary, dataset: str, test: str) -> TextTable:
    block = summary.blocks[dataset, test]
    is_first = test == summary.tests(dataset)[0]
    names = [
        name
        for name in summary.shown
        if any(row[f"{name}_runs"] for row in block.values())
        and (is_first or name not in OF_THE_FIT)
    ]
    rows = [
        [Text(summary.label(entry)), _verdicts([row]), *(_text(summary, entry, n) for n in names)]
        for entry, row in block.items()
    ]
    rows += _published(summary, [(dataset, name) for name in names] * is_first)
    is_of_models = len(block) > 1 and len({entry[3] for entry in block}) == 1
    has_errors = any(
        np.isfinite(row.get(f"{name}_se", np.nan)) for row in block.values() for name in names
    )
    return TextTable(
        f"{dataset}, {test}" if test else dataset,
        _spread(summary, {row["runs"] for row in block.values()}) if has_errors else "",
        [
            "Model" if is_of_models else "Method",
            "Verdicts",
            *(COLUMNS[name].heading for name in names),
        ],
        rows,
        fixed=2,
    )


def _overview(summary: Summary) -> Iterator[TextTable]:
    """The first score of each method, with data sets across."""
    name = next(iter(summary.measures), None)
    datasets = [dataset for dataset in summary.plan.datasets if name in summary.scores(dataset)]
    if name is None or len(datasets) < 2:
        return
    several = any(summary.label(e) != e[3] for d in datasets for e in summary.first_block(d))
    entries: dict[str, dict[str, Entry]] = {}
    for dataset in datasets:
        for entry in summary.first_block(dataset):
            label = f"{entry[2]}: {entry[3]}" if several else entry[3]
            entries.setdefault(label, {})[dataset] = entry
    rows = [
        [
            Text(label),
            _verdicts([summary.blocks[entry[:2]][entry] for entry in found.values()]),
            *(_text(summary, found[d], name) if d in found else Text(MISSING) for d in datasets),
        ]
        for label, found in entries.items()
    ]
    rows += _published(summary, [(dataset, name) for dataset in datasets])
    runs = {row["runs"] for dataset in datasets for row in summary.first_block(dataset).values()}
    caption = _spread(summary, runs) if summary.table[f"{name}_se"].notna().any() else ""
    heading = f"{COLUMNS[name].heading} on each data set"
    yield TextTable(heading, caption, ["Method", "All verdicts", *datasets], rows, fixed=2)


def _audit(summary: Summary) -> Iterator[TextTable]:
    """Each method's verdicts against its actual errors."""
    fits = summary.fits
    if "wrong" not in fits:
        return
    fits = fits[fits["wrong"].notna() | (fits["verdict"] == "failed")]
    kinds = [(verdict, wrong) for verdict in ("ok", "bad", "unchecked") for wrong in (False, True)]
    rows = []
    for method, own in [*fits.groupby("method", sort=False), ("All", fits)]:
        counts = [((own["verdict"] == v) & (own["wrong"] == wrong)).sum() for v, wrong in kinds]
        counts.append((own["verdict"] == "failed").sum())
        rows.append([Text(str(method)), *(Text(str(count)) for count in counts)])
    header = [f"{verdict}, {'wrong' if wrong else 'close'}" for verdict, wrong in kinds]
    yield TextTable(
        "Verdicts against actual errors",
        f"Numbers of fits. A fit is wrong if some mean is off by over {WRONG_MEAN} of the "
        f"reference's sd, or some sd by over a factor of {WRONG_SD}; otherwise it is close.",
        ["Method", *header, "failed"],
        rows,
    )
