"""A posterior as text and as HTML."""

from html import escape
from itertools import islice

import numpy as np

from bayesuq._posterior.record import FitState

_MAX_ROWS = 20
_MAX_PER_SITE = 8
_COLUMNS = ("", "mean", "sd", "5%", "95%")
_COLOURS = {"ok": "#00795a", "unchecked": "#9a6700", "bad": "#c0392b"}


def _heading(state: FitState) -> str:
    count = len(state.draws.positions)
    chains = f" in {state.draws.num_chains} chains" if state.draws.num_chains > 1 else ""
    draws = "1 draw" if count == 1 else f"{count:,} draws"
    return f"Posterior by {state.method}: {draws}{chains}, {state.seconds:.1f} s"


def _rows(state: FitState) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for name, values in sorted(state.values.items(), key=lambda item: item[1].size > 1e5):
        for index in islice(np.ndindex(values.shape[1:]), _MAX_PER_SITE):
            element = values[(slice(None), *index)].astype(float)
            with np.errstate(invalid="ignore", over="ignore"):
                figures = (element.mean(), element.std(), *np.quantile(element, (0.05, 0.95)))
            label = f"{name}{list(index)}" if index else name
            rows.append((label, *(f"{figure:.4g}" for figure in figures)))
    return rows[:_MAX_ROWS]


def _remarks(state: FitState, num_shown: int) -> list[str]:
    hidden = sum(values[0].size for values in state.values.values()) - num_shown
    more = [f"{hidden:,} more values are in .draws."] if hidden else []
    return [*state.diagnostics.reasons, *state.diagnostics.notes, *more]


def as_text(state: FitState) -> str:
    rows = _rows(state)
    width = max(len(row[0]) for row in rows)
    table = [
        f"  {label:<{width}}" + "".join(f"{cell:>12}" for cell in cells)
        for label, *cells in (_COLUMNS, *rows)
    ]
    heading = f"{_heading(state)}. Verdict: {state.diagnostics.verdict}"
    return "\n".join([heading, *table, *(f"- {text}" for text in _remarks(state, len(rows)))])


def as_html(state: FitState) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows, verdict = _rows(state), state.diagnostics.verdict
    remarks = "".join(f"<li>{escape(text)}</li>" for text in _remarks(state, len(rows)))
    # The classes keep a notebook's MathJax away from dollar signs in users' names.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(_heading(state))}. Verdict: '
        f'<strong style="color: {_COLOURS[verdict]}">{verdict}</strong></p>'
        f"<table><thead>{line('th', _COLUMNS)}</thead>"
        f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table><ul>{remarks}</ul></div>"
    )
