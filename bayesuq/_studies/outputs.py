"""A study's output files, by name."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bayesuq._markup import latex, markdown
from bayesuq._report.tables import Text, TextTable
from bayesuq._report.templates import templates
from bayesuq._studies.figures import draw_figures
from bayesuq._studies.findings import findings, remarks
from bayesuq._studies.record import make_record, record_lines
from bayesuq._studies.summary import Summary
from bayesuq._studies.tables import legend, result_tables
from bayesuq._tabular.spreadsheets import for_spreadsheets

TEXT_FILES = ("report.html", "README.md", "tables.tex", "cells.csv", "summary.csv", "record.json")
# About how many characters fit across an article's page, in the sizes to try.
_CHARACTERS_ACROSS = {"footnotesize": 75, "scriptsize": 84}


def render(summary: Summary, out: Path) -> dict[str, bytes]:
    file, record = summary.plan.file, make_record(summary, out)
    tables, figures = result_tables(summary), draw_figures(summary)
    content = {
        "title": file.title or summary.plan.path.stem,
        "findings": findings(summary),
        "note": [part for part in re.split(r"\n\s*\n", file.note) if part.strip()],
        "tables": tables,
        "legend": legend(summary),
        "figures": figures,
        "remarks": remarks(summary),
        "record": list(record_lines(summary, record)),
        "runs": record["runs"],
        "unit": summary.plan.unit,
        "sources": record["sources"],
    }
    environment = templates("bayesuq._studies")
    environment.filters |= {"md": markdown, "base64": lambda data: base64.b64encode(data).decode()}
    texts = {
        name: environment.get_template(f"{name}.jinja").render(content) for name in TEXT_FILES[:2]
    }
    texts["tables.tex"] = "\n".join(_latex(tables, legend(summary), summary.plan.path.stem)) + "\n"
    for name, frame in (("cells", summary.cells), ("summary", summary.table.reset_index())):
        texts[f"{name}.csv"] = for_spreadsheets(frame).to_csv(index=False, lineterminator="\n")
    texts["record.json"] = json.dumps(record, indent=1, ensure_ascii=False) + "\n"
    files = {name: text.encode() for name, text in texts.items()}
    for figure in figures:
        files |= {f"figures/{figure.name}.{kind}": data for kind, data in figure.files.items()}
    return files


def _latex(tables: Sequence[TextTable], legend: Sequence[str], study: str) -> Iterator[str]:
    yield r"% Written by bayesuq. \input this file; it needs \usepackage{booktabs}."
    for number, table in enumerate(tables, 1):
        layouts = {size: _divided(table, across) for size, across in _CHARACTERS_ACROSS.items()}
        size = min(layouts, key=lambda size: len(layouts[size]))
        for part, columns in enumerate(layouts[size]):
            caption = f"{table.heading}{', continued' * bool(part)}. {table.caption}"
            fixed = sum(column < table.fixed for column in columns)
            label = re.sub(r"[^a-z0-9]+", "-", f"{study} {number} {part + 1}".lower())
            yield "\n" + r"\begin{table}[!htbp]"
            yield rf"\centering\{size}\setlength{{\tabcolsep}}{{3pt}}"
            yield rf"\caption{{{latex(caption)}}}\label{{tab:{label}}}\smallskip"
            yield rf"\begin{{tabular}}{{{'l' * fixed}{'r' * (len(columns) - fixed)}}}"
            yield r"\toprule"
            yield " & ".join(_heading(table.header[column]) for column in columns) + r" \\"
            yield r"\midrule"
            for row in table.rows:
                yield " & ".join(_cell(row[column]) for column in columns) + r" \\"
            yield from (r"\bottomrule", r"\end{tabular}", r"\end{table}")
        # LaTeX holds back only so many floats.
        if number % 8 == 0:
            yield r"\clearpage"
    yield from (f"\n{{\\footnotesize\\noindent {latex(text)}\\par}}" for text in legend)


def _divided(table: TextTable, across: int) -> list[list[int]]:
    """The columns of each part of a table that is too wide for a page."""
    widths = [
        2
        + max(*map(len, _lines(heading)), *(max(len(_tight(t.text)), len(t.aside)) for t in texts))
        for heading, *texts in zip(table.header, *table.rows, strict=True)
    ]
    parts = [list(range(table.fixed))]
    for column in range(table.fixed, len(widths)):
        width = sum(widths[other] for other in [*parts[-1], column])
        if column > table.fixed and width > across:
            parts.append([0])
        parts[-1].append(column)
    return parts


def _tight(text: str) -> str:
    return text.replace(" ± ", "±")


def _lines(heading: str) -> list[str]:
    return heading.rsplit(" ", 1) if len(heading) > 8 else [heading]


def _heading(heading: str) -> str:
    lines = [latex(line) for line in _lines(heading)]
    return lines[0] if len(lines) == 1 else r"\shortstack[r]{" + r"\\".join(lines) + "}"


def _cell(cell: Text) -> str:
    text = re.sub(r"^-(?=\d|\$\\infty)", "$-$", latex(_tight(cell.text)))
    text = rf"\textbf{{{text}}}" if cell.bold else text
    if not cell.aside:
        return text
    aside = rf"\scriptsize {latex(cell.aside)}"
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{text}\\{aside}\end{{tabular}}"
