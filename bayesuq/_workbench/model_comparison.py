"""`compare_models`: which model predicts held-out rows best, and their best mixture."""

from __future__ import annotations

import html
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesuq._checking.held_out import HeldOutScores, error_of_sum
from bayesuq._errors import BayesuqError, DataError
from bayesuq._fitted.posterior import Posterior, Stacked
from bayesuq._predictive.predictive import Predictive
from bayesuq._predictive.stack import stack
from bayesuq._report.findings import listed
from bayesuq._report.formatting import with_error
from bayesuq._workbench.same_rows import require_same_rows

if TYPE_CHECKING:
    import pandas as pd

# Below this many nats a difference's standard error is unreliable (Sivula et al. 2025).
_LEAST_CLEAR_GAP = 4.0
_LEAST_WEIGHT = 1e-4


class ModelComparison(Stacked):
    """Several models' held-out scores. It predicts as their stack. Made by `compare_models`.

    Attributes:
        table: A pandas DataFrame with a row per label, the best first: `elpd` and `elpd_se`;
            `elpd_diff`, which is `elpd` minus the best, and its paired `elpd_diff_se`; the stacking
            `weight`; and the number of `unreliable` rows.
        scores: Each label's `HeldOutScores`.
        findings: What was found, in sentences.

    Examples:
        >>> half = bq.cross_validate(model, train, "laplace", folds=2)
        >>> unrelated = bq.cross_validate(model, train.assign(x=0.0), "laplace", folds=2)
        >>> stack = bq.compare_models({"with x": half, "without": unrelated})
        >>> stack.predict({"x": [0.0, 1.0]}).mean.round()
        array([1., 3.])
    """

    def __init__(self, scores: Mapping[str, HeldOutScores]) -> None:
        import pandas as pd

        self.scores = dict(sorted(scores.items(), key=lambda item: -item[1].elpd))
        best, *_ = ranked = list(self.scores.values())
        with np.errstate(invalid="ignore"):
            gaps = [each.pointwise - best.pointwise for each in ranked[1:]]
        columns = {
            "elpd": [each.elpd for each in ranked],
            "elpd_se": [each.se for each in ranked],
            "elpd_diff": [0.0, *(each.elpd - best.elpd for each in ranked[1:])],
            "elpd_diff_se": [0.0, *(error_of_sum(gap, best.groups) for gap in gaps)],
            "weight": _stacking_weights(np.stack([np.ma.compressed(s.pointwise) for s in ranked])),
            "unreliable": [int(np.sum(~each.reliable)) for each in ranked],
        }
        self.table = pd.DataFrame(columns, pd.Index(list(self.scores), name="model"))
        self.findings = _findings(self.table, self.scores)

    def predict(self, data: Any, *, units: str | None = None) -> Predictive:
        """The models' predictions for the rows of `data`, mixed by their weights.

        A model that was cross-validated is fitted to all of its rows on first use. `units` is as
        in `Posterior.predict`.
        """
        predictives = [
            posterior.predict(data, units=units) for posterior in self.posteriors.values()
        ]
        return stack(predictives, self.table.loc[list(self.posteriors), "weight"].to_numpy())

    def observed(self, data: Any) -> np.ndarray:
        """(rows, ...) the target in `data` as the models' sites see it."""
        return next(iter(self.posteriors.values())).observed(data)

    def __repr__(self) -> str:
        return "\n".join([*self.findings, self.table.round(2).to_string()])

    def _repr_html_(self) -> str:
        # The classes keep a notebook's MathJax away from dollar signs in users' names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(" ".join(self.findings))}'
            f"</p>{self.table.round(2).to_html()}</div>"
        )

    @cached_property
    def posteriors(self) -> dict[str, Posterior]:
        """The fits of the models that have a weight, by label. Cross-validated ones run now."""
        posteriors = {}
        for label in self.table.index[self.table["weight"] > 0]:
            if (get_posterior := self.scores[label].get_posterior) is None:
                raise DataError(
                    f"The scores of {label!r} come with no fit to predict from. Pass a posterior, "
                    "or the result of its loo() or of bq.cross_validate."
                )
            posteriors[label] = get_posterior()
        return posteriors


def compare_models(models: Mapping[str, Posterior | HeldOutScores]) -> ModelComparison:
    """Rank models of the same rows by their held-out log density, and weigh them by stacking.

    Args:
        models: By label: posteriors, whose `loo()` is taken, or the results of `loo()` and
            `cross_validate`.

    Raises:
        DataError: The models score different rows, or score them in different units.

    Examples:
        >>> without = bq.fit(model, train.assign(x=0.0), "laplace")
        >>> result = bq.compare_models({"without x": without, "with x": posterior})
        >>> result.table.index.tolist()  # the best first
        ['with x', 'without x']
    """
    if not (isinstance(models, Mapping) and len(models) > 1):
        raise DataError('Pass two or more models by label: {"pooled": a, "by county": b}.')
    for label, item in models.items():
        if not (isinstance(label, str) and isinstance(item, Posterior | HeldOutScores)):
            raise DataError(
                "Each model must have text for its label, and be the result of bq.fit, loo() or "
                f"bq.cross_validate; {label!r} is a {type(item).__name__}."
            )
    scores = {label: _scores(label, item) for label, item in models.items()}
    require_same_rows(scores)
    return ModelComparison(scores)


def _scores(label: str, item: Posterior | HeldOutScores) -> HeldOutScores:
    try:
        return item.loo() if isinstance(item, Posterior) else item
    except BayesuqError as error:
        raise type(error)(f"{label}: {error}") from error


def _stacking_weights(log_densities: np.ndarray) -> np.ndarray:
    """The mixture of (models, rows) densities with the highest log score (Yao et al. 2018)."""
    from scipy.optimize import minimize

    count, peaks = len(log_densities), log_densities.max(axis=0)
    # A row that every model rules out favours none.
    densities = np.exp(log_densities[:, np.isfinite(peaks)] - peaks[np.isfinite(peaks)])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixed = weights @ densities
        return weights.sum() - np.log(mixed).mean(), 1 - (densities / mixed).mean(axis=1)

    # The first term makes the best weights add up to 1, so that bounds are the only constraint.
    bounds, options = [(1e-12, None)] * count, {"ftol": 1e-15, "gtol": 1e-10}
    weights = minimize(loss, np.full(count, 1 / count), jac=True, bounds=bounds, options=options).x
    weights = np.where(weights < _LEAST_WEIGHT / len(peaks), 0, weights)
    return weights / weights.sum()


def _findings(table: pd.DataFrame, scores: Mapping[str, HeldOutScores]) -> list[str]:
    from scipy.stats import t

    (best, _), *others = table.iterrows()
    groups, pointwise = scores[best].groups, scores[best].pointwise
    critical = t.isf(0.025, np.ma.count(pointwise) - 1 if groups is None else groups.max())
    worse: list[str] = []
    close: list[str] = []
    for label, row in others:
        gap, error = -row["elpd_diff"], row["elpd_diff_se"]
        is_clear = gap == np.inf or (gap > _LEAST_CLEAR_GAP and gap > critical * error)
        (worse if is_clear else close).append(f"{label} (by {with_error(gap, error)} nats)")
    sentences = []
    if close:
        sentences.append(f"There is no clear difference: {best} leads {listed(close)}.")
    if worse:
        sentences.append(f"{best} predicts clearly better than {listed(worse)}.")
    if doubtful := [f"{n:,} of {label}" for label, n in table["unreliable"].items() if n]:
        sentences.append(
            f"Some rows' scores are unreliable ({listed(doubtful)}), so this may mislead. The "
            "notes of their scores say what to do."
        )
    if len(schemes := dict.fromkeys(each.scheme for each in scores.values())) > 1:
        sentences.append(
            f"The schemes differ ({listed(list(schemes))}), which favours the models that were "
            "fitted to more rows."
        )
    return sentences
