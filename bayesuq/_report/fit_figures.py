"""The figures of one fit's report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bayesuq._checking.row_likelihoods import target_outcomes
from bayesuq._errors import BayesuqError
from bayesuq._families.censoring import is_censored, is_missing
from bayesuq._model.evaluation import data_size
from bayesuq._posterior.predicting import predictive_for
from bayesuq._posterior.record import FitState
from bayesuq._posterior.replicates import replicates
from bayesuq._predictive.predictive import on_rows, under_draws
from bayesuq._queries.new_data import fitted_query
from bayesuq._report.figures import Panel, embedded
from bayesuq._seeds import derive_key, generator
from bayesuq.plots import calibration, survival
from bayesuq.plots._style import name_axes, panels

_COLOUR = "#0072B2"
_NUM_REPLICATES = 30
_NUM_LEVELS = 200
_NUM_CURVE_DRAWS = 128
_MAX_ROWS = 2000


@contextmanager
def _drawn(found: list[Panel], caption: str) -> Iterator[Any]:
    figure = Figure(figsize=(3.6, 2.4), layout="constrained")
    yield panels(figure.add_subplot(), 1)[0]
    found.append(Panel(embedded(figure, "svg"), caption))


def drawn(plot: Callable[[Any], Any], width: float, height: float) -> str:
    """What `plot(ax)` draws, as an image's source."""
    figure = Figure(figsize=(width, height), layout="constrained")
    plot(ax := figure.add_subplot())
    # Each labelled row of a forest plot needs its line.
    figure.set_figheight(max(height, 0.8 + 0.18 * len(ax.get_yticks())))
    return embedded(figure, "svg")


def histograms(parameters: dict[str, np.ndarray]) -> list[Panel]:
    """Of the middle 99% of each parameter's draws, if they vary."""
    found: list[Panel] = []
    for name, draws in parameters.items():
        low, high = np.quantile(np.nan_to_num(draws), (0.005, 0.995))
        if 1e-12 * abs(high) < high - low < 1e300:
            with _drawn(found, name) as ax:
                ax.hist(draws, 40, range=(low, high), color=_COLOUR, histtype="stepfilled")
                ax.set_yticks([])
                ax.spines["left"].set_visible(False)
    return found


def replicate_curves(state: FitState) -> list[Panel]:
    """The data's distribution function over those of replicates; or what suits its kind better."""
    bound = state.require_model()
    observed = target_outcomes(bound, state.draws.positions)[0]
    found: list[Panel] = []
    is_binary = bound.structure.sites[bound.target].family.startswith("Bernoulli")
    if is_censored(observed).any() or (is_binary and observed.ndim == 1):
        with suppress(BayesuqError):  # Not all rows can be predicted, nor all censoring drawn.
            found.append(_against_predictions(state, observed, is_binary))
        return found
    count = int(np.clip(50_000_000 // data_size(bound), 1, _NUM_REPLICATES))
    draws = np.linspace(0, len(state.draws.positions), count, False).astype(int)
    copies = replicates(bound, state.draws.points(draws), derive_key(state.seed, "report"))
    seen, levels = ~is_missing(observed), np.linspace(0, 1, _NUM_LEVELS)

    def curve(values: np.ndarray) -> np.ndarray:
        return np.quantile(np.asarray(values, float)[seen], levels, method="inverted_cdf")

    with _drawn(found, "The data (black) and replicates (blue)") as ax:
        for values in copies[bound.target]:
            ax.step(curve(values), levels, where="post", color=_COLOUR, alpha=0.25, linewidth=0.8)
        ax.step(curve(observed), levels, where="post", color="black")
        name_axes(ax, bound.target, "Share at or below")
    return found


def _against_predictions(state: FitState, observed: np.ndarray, is_binary: bool) -> Panel:
    bound = state.require_model()
    predictive = predictive_for(state, bound, fitted_query(bound), derive_key(state.seed, "report"))
    count = len(state.draws.positions)
    predictive = under_draws(predictive, np.arange(0, count, max(1, count // _NUM_CURVE_DRAWS)))
    if len(observed) > _MAX_ROWS:
        rows = generator(derive_key(state.seed, "report")).permutation(len(observed))[:_MAX_ROWS]
        predictive, observed = on_rows(predictive, rows), observed[rows]
    plot: Any = calibration if is_binary else survival
    caption = "Calibration on the fitted rows" if is_binary else "Survival of the fitted rows"
    return Panel(drawn(lambda ax: plot(predictive, observed, ax=ax), 3.6, 2.7), caption)
