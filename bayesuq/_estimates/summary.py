"""Draws as a table, which prints no more digits than they support."""

import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from bayesuq._errors import DataError
from bayesuq._markup import latex, markdown
from bayesuq._posterior.estimates import elements
from bayesuq._posterior.record import FitState
from bayesuq._predictive.regions import check_level

_FEWEST_FOR_ESS = 4
_COLUMNS = ("mean", "sd", "lower", "upper", "p_positive", "ess_bulk", "r_hat")
# A normal's, at the default level. It decides only the number of digits.
_SDS_PER_INTERVAL = 3.3


class Summary(pd.DataFrame):
    """A DataFrame whose `to_latex` and `to_markdown` round each row to its Monte Carlo error."""

    # The effective draws behind a row that has no ess_bulk, which a user may have dropped.
    _metadata: ClassVar[list[str]] = ["num_draws"]
    num_draws: float = 1

    @property
    def _constructor(self) -> type["Summary"]:
        return Summary

    def __finalize__(self, other: Any, method: str | None = None, **options: Any) -> Self:
        """pandas passes no metadata through `concat`, whose parts it names by version."""
        super().__finalize__(other, method, **options)
        if method == "concat":
            parts = other.input_objs if hasattr(other, "input_objs") else other.objs
            self.num_draws = min((p.num_draws for p in parts if isinstance(p, Summary)), default=1)
        return self

    def as_text(self) -> pd.DataFrame:
        """Each cell as text."""
        rows = [_rounded(row, self.num_draws) for row in self.to_dict("records")]
        return pd.DataFrame(rows, self.index, self.columns)

    def to_latex(self, buf: Any = None, **options: Any) -> Any:
        """As pandas', but rounded and escaped; unless you give `float_format` or `formatters`."""
        if options.keys() & {"float_format", "formatters"}:
            return pd.DataFrame(self).to_latex(buf, **options)
        text, columns = self.as_text(), options.pop("columns", None)
        text = text if columns is None else text[list(columns)]
        # With escape=False the user's own text is LaTeX, but this table's still is not.
        escape: Callable[[str], str] = str if options.pop("escape", True) is False else latex
        for name in text:
            text[name] = text[name].map(latex if name == "p_positive" else escape)
        text = text.rename(index=lambda label: escape(label_text(label)))
        text.index.names = [name and escape(str(name)) for name in text.index.names]
        text.columns = [(latex if name in _COLUMNS else escape)(str(name)) for name in text.columns]
        layout = "l" * text.index.nlevels * options.get("index", True) + "r" * text.shape[1]
        return text.to_latex(buf, **{"column_format": layout, "multirow": False, **options})

    def to_markdown(self, buf: Any = None, *, index: bool = True, **options: Any) -> Any:
        """A pipe table. With other `options` it is pandas', which needs the package tabulate."""
        text = self.as_text()
        if options:
            return text.to_markdown(buf, index=index, **{"disable_numparse": True, **options})
        skipped = 0 if index else text.index.nlevels
        header, *body = (
            "| " + " | ".join(markdown(label_text(cell)) for cell in row[skipped:]) + " |"
            for row in cells(text)
        )
        rule = "|" + "---|" * (text.index.nlevels - skipped) + "--:|" * text.shape[1]
        table = "\n".join([header, rule, *body])
        if buf is None:
            return table
        _ = buf.write(table) if hasattr(buf, "write") else Path(buf).write_text(table, "utf-8")
        return None


def label_text(label: Any) -> str:
    return f"{label:.10g}" if isinstance(label, float) else str(label)


def cells(text: pd.DataFrame) -> list[list[str]]:
    """The header and then each row, with the index in front."""
    labels = text.index.to_frame().astype(object).to_numpy().tolist()
    header = [*(name or "" for name in text.index.names), *text.columns]
    rows = [[*own, *row] for own, row in zip(labels, text.to_numpy().tolist(), strict=True)]
    return [[*map(label_text, row)] for row in [header, *rows]]


def _rounded(row: dict[Any, Any], num_draws: float) -> list[str]:
    """The last digit is the first that another seed might change."""
    figures = {name: value for name, value in row.items() if isinstance(value, float | int)}
    size = figures.get("ess_bulk", math.nan)
    size = size if size > 0 else num_draws
    width = figures.get("upper", math.nan) - figures.get("lower", math.nan)
    error = figures.get("sd", abs(width) / _SDS_PER_INTERVAL) / math.sqrt(size)
    places = {"ess_bulk": 0, "r_hat": 2, "p_positive": 2}
    if 1e-12 * abs(figures.get("mean", 0)) < error < math.inf:
        places |= dict.fromkeys(("mean", "sd", "lower", "upper"), -math.floor(math.log10(error)))

    def text(name: Any, value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        if name not in places or not math.isfinite(value):
            return "" if math.isnan(value) else f"{value:.4g}"
        if name == "p_positive" and error > 0 and (0 <= value < 0.005 or 0.995 < value <= 1):
            return "< 0.01" if value < 0.5 else "> 0.99"
        return f"{round(value, places[name]):z.{max(places[name], 0)}f}"

    return [text(name, value) for name, value in row.items()]


def summarise(state: FitState, draws: np.ndarray, index: pd.Index, level: float) -> Summary:
    """A row for each column of `draws`, (draws, rows), which follow the fit's own."""
    with np.errstate(all="ignore"):
        lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        positive = np.where(np.isnan(draws).any(axis=0), np.nan, (draws > 0).mean(axis=0))
        columns = {"mean": draws.mean(axis=0), "sd": draws.std(axis=0)}
        columns |= {"lower": lower, "upper": upper, "p_positive": positive}
        if state.draws.markov and len(draws) == len(state.draws.positions):
            columns |= _mixing(draws.T.reshape(len(index), state.draws.num_chains, -1))
    table = Summary(columns, index)
    # Resampling repeats draws, which adds nothing to their precision.
    distinct = len(np.unique(state.draws.positions.sum(axis=1)))
    table.num_draws = np.fmin.reduce(columns.get("ess_bulk", []), initial=float(distinct))
    return table


def _mixing(chains: np.ndarray) -> dict[str, np.ndarray]:
    from arviz_stats.base import array_stats

    size, r_hat = np.full((2, len(chains)), np.nan)
    varies = np.ptp(chains, axis=(1, 2)) > 0
    if varies.any() and chains.shape[2] >= _FEWEST_FOR_ESS:
        size[varies] = array_stats.ess(chains[varies])
        r_hat[varies] = array_stats.rhat(chains[varies])
    return {"ess_bulk": size, "r_hat": r_hat}


def summary(state: FitState, level: float, sites: str | Sequence[str] | None) -> Summary:
    check_level(level)
    found = dict(elements(state, chosen_sites(sites, state.values)))
    index = pd.Index(list(found), name="parameter")
    return summarise(state, np.stack(list(found.values()), axis=1), index, level)


def chosen_sites(sites: Any, known: Collection[str], setting: str = "sites") -> list[str]:
    """The names in `sites`, checked; all that are `known` for `None`."""
    if sites is None:
        return list(known)
    chosen = (
        list(sites) if isinstance(sites, Collection) and not isinstance(sites, str) else [sites]
    )
    if not chosen or not all(isinstance(name, str) and name in known for name in chosen):
        raise DataError(f"{setting}= must name some of the sites {list(known)}; got {chosen}.")
    return chosen
