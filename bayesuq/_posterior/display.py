"""A posterior as text and as HTML."""

from html import escape
from itertools import islice

from bayesuq._posterior.estimates import elements, estimate
from bayesuq._posterior.record import FitState

_MAX_ROWS = 20
_MAX_PER_SITE = 8
_COLUMNS = ("", "mean", "sd", "5%", "95%")
_COLOURS = {"ok": "#00795a", "unchecked": "#9a6700", "bad": "#c0392b"}


def _heading(state: FitState) -> str:
    count = len(state.draws.positions)
    chains = f" in {state.draws.num_chains} chains" if state.draws.num_chains > 1 else ""
    draws = "1 draw" if count == 1 else f"{count:,} draws"
    kind = "Prior" if state.method == "prior" else f"Posterior by {state.method}"
    return f"{kind}: {draws}{chains}, {state.seconds:.1f} s"


def _rows(state: FitState) -> list[tuple[str, ...]]:
    sites = sorted(state.values, key=lambda name: state.values[name].size > 1e5)
    return [
        (name, *(f"{figure:.4g}" for figure in estimate(draws)))
        for name, draws in islice(elements(state, sites, _MAX_PER_SITE), _MAX_ROWS)
    ]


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
