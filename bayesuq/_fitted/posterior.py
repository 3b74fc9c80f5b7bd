"""A fitted model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.indexes import index_of
from bayesuq._posterior import display
from bayesuq._posterior.call_cache import observed_once, query_once
from bayesuq._posterior.netcdf import save_tree
from bayesuq._posterior.predicting import predictive_for
from bayesuq._posterior.record import FitState
from bayesuq._predictive.new_labels import new_labels
from bayesuq._predictive.predictive import Predictive, mixture_of
from bayesuq._queries.held_outcomes import with_outcome_argument
from bayesuq._queries.new_data import future_of, query_of
from bayesuq._queries.query import Query
from bayesuq._queries.time_axis import along_time
from bayesuq._seeds import derive_key

if TYPE_CHECKING:
    import pandas
    import xarray

    from bayesuq._checking.evidence import Evidence
    from bayesuq._checking.held_out import HeldOutScores
    from bayesuq._estimates.estimate import Estimate

Groups = str | Mapping[str, str] | None


@dataclass(kw_only=True, eq=False, repr=False)
class Posterior:
    """Draws from a posterior, with a verdict on them. Made by `fit` and `load`.

    Attributes:
        draws: For each latent and deterministic site, an array (draws, ...): constrained, equally
            weighted, chain after chain.
        diagnostics: Whether to trust them, and why not.
        info: What else the method found, such as `log_evidence`.
        method: The method's name.
        seconds: The wall time of the fit, compilation included.

    Examples:
        >>> posterior.draws["slope"].shape, posterior.diagnostics.verdict
        ((2000,), 'ok')
        >>> posterior.predict({"x": [0.0, 1.0]}).mean.round()
        array([1., 3.])
    """

    draws: dict[str, np.ndarray]
    diagnostics: Diagnostics
    info: dict[str, Any]
    method: str
    seconds: float
    _state: FitState

    def predict(
        self,
        data: Any = None,
        *,
        target: str | None = None,
        units: str | None = None,
        groups: Groups = None,
    ) -> Predictive:
        """The target's distribution on the rows of `data`, whatever target `data` holds.

        Args:
            data: The per-row arguments; others default to their training values. With none, the
                rows are the fitted ones, each with its own fitted latents. One value stands for a
                whole column. An input that another site observes is simulated if it is `None`.
            target: Another observed site to predict.
            units: Where each row has latents of its own: `"same"` keeps the fitted ones, for all
                the fitted rows in order, and `"new"` draws them afresh. It must be given if there
                are as many rows as in the fit.
            groups: `"typical"` puts the group effects at their prior's centre, and `"new"` draws
                them afresh. `{site: either}` does so for those sites alone.
        """
        bound, positions = self._aimed_at(target), self._state.draws.positions
        if groups is None:
            query, labels = query_once(bound, data, units, positions), new_labels(bound, data)
        else:
            from bayesuq._estimates.groups import grouped_query, unseen_labels

            query_on = partial(query_of, bound, units=units, positions=positions)
            query, labels = grouped_query(bound, data, groups, query_on), unseen_labels(bound, data)
        if units == "same" and data is not None:
            from bayesuq._estimates.effects import require_same_units_to_respond

            require_same_units_to_respond(bound, query.chunk(0, 1))
        return self._predictive(bound, query, labels, data)

    def forecast(
        self, future: Any = None, *, steps: int | None = None, target: str | None = None
    ) -> Predictive:
        """The target's distribution on the rows that follow the training rows, in order.

        Samples are joint paths. A target in `future` is never read.

        Args:
            future: The per-row arguments of those rows.
            steps: How many rows follow, where the target is the only per-row argument.
            target: Another observed site to forecast.
        """
        bound, future = along_time(self._aimed_at(target), future, steps)
        query = future_of(bound, future, steps, self._state.draws.positions, pad=True)
        return self._predictive(bound, query, new_labels(bound, future), future)

    def _aimed_at(self, target: str | None) -> BoundModel:
        return with_outcome_argument(self._state.require_model().aimed_at(target))

    def _predictive(
        self, bound: BoundModel, query: Query, labels: tuple[str, ...], data: Any
    ) -> Predictive:
        key = derive_key(self._state.seed, "predict", *labels)
        found = predictive_for(self._state, bound, query, key, labels)
        index = bound.source.index if data is None else index_of(data, query.num_rows)
        return Predictive(mixture_of(found), index)

    def observed(self, data: Any = None, *, target: str | None = None) -> np.ndarray:
        """The target in `data` as its site sees it, (rows, ...): log y for `obs=jnp.log(y)`.

        If some rows are NaN, masked or censored, the result is a NumPy masked array.
        """
        return observed_once(self._aimed_at(target), data, self._state.draws.positions)

    def summary(
        self, level: float = 0.9, sites: str | Sequence[str] | None = None
    ) -> "pandas.DataFrame":
        """A row for each element of `sites`, such as `a[Leeds]`; by default, of all in `draws`.

        Returns:
            `mean`, `sd`, the `lower` and `upper` ends of the equal-tailed interval at `level`, and
            `p_positive`; for chains also `ess_bulk` and `r_hat`. Its `to_latex` and `to_markdown`
            keep the digits that the Monte Carlo error supports.
        """
        from bayesuq._estimates.summary import summary

        return summary(fit_state(self), level, sites)

    def simulate(
        self,
        data: Any = None,
        sites: str | Sequence[str] | None = None,
        do: Mapping[str, Any] | None = None,
        seed: int = 0,
        *,
        steps: int | None = None,
        units: str | None = None,
        groups: Groups = None,
    ) -> dict[str, np.ndarray]:
        """Run the model once for each draw, and return `{site: (draws, ...)}`.

        Every observed site is drawn anew. Later sites read that draw if its argument is `None`,
        and else the argument.

        Args:
            data: As in `predict`; for a series, as in `forecast`.
            sites: Latent, deterministic or observed ones. By default, all that `data` decide.
            do: Values at which to fix sample sites. Other latents keep their fitted values.
            seed: Of the noise.
            steps: As in `forecast`.
            units: As in `predict`.
            groups: As in `predict`.
        """
        from bayesuq._estimates.simulation import simulate

        return simulate(fit_state(self), data, sites, do, seed, steps, units, groups)

    def average(
        self,
        data: Any = None,
        at: Mapping[str, Any] | None = None,
        by: Any = None,
        weights: Any = None,
        *,
        level: float = 0.9,
        target: str | None = None,
        units: str | None = None,
        groups: Groups = None,
    ) -> "Estimate":
        """The expected outcome, or each class's probability, averaged over rows in each draw.

        Args:
            data: The rows, as in `predict`; by default the fitted ones.
            at: For some inputs, a value or a list of values to give to every row. The estimate
                has a row for each combination.
            by: A column of `data`, a list of columns, or (rows,) labels: an average for each group.
            weights: A column of `data`, or (rows,) numbers. The fit's own weights are not used.
            level: Of the intervals.
            target: As in `predict`.
            units: As in `predict`.
            groups: As in `predict`.
        """
        from bayesuq._estimates.verbs import Question, average

        state = fit_state(self).aimed_at(target)
        return average(Question(state, data, at, by, weights, level, units, groups))

    def contrast(
        self,
        argument: str,
        values: Sequence[Any] = (0, 1),
        scale: str = "difference",
        *,
        data: Any = None,
        at: Mapping[str, Any] | None = None,
        by: Any = None,
        weights: Any = None,
        level: float = 0.9,
        target: str | None = None,
        units: str | None = None,
        groups: Groups = None,
    ) -> "Estimate":
        """The `average` with `argument` at the second of two `values`, against that at the first.

        Either value may be a column, as in `(rows["age"], rows["age"] + 10)`. `scale` is
        `"difference"`, `"ratio"` or `"odds_ratio"`. The rest is as in `average`.
        """
        from bayesuq._estimates.verbs import Question, contrast

        question = Question(
            fit_state(self).aimed_at(target), data, at, by, weights, level, units, groups
        )
        return contrast(question, argument, values, scale)

    def slope(
        self,
        argument: str,
        data: Any = None,
        at: Mapping[str, Any] | None = None,
        by: Any = None,
        weights: Any = None,
        *,
        level: float = 0.9,
        target: str | None = None,
        units: str | None = None,
        groups: Groups = None,
    ) -> "Estimate":
        """The derivative of the `average` in `argument`: its average marginal effect.

        Statistics of the training rows, such as a mean that the model subtracts, are held.
        """
        from bayesuq._estimates.verbs import Question, slope

        state = fit_state(self).aimed_at(target)
        return slope(Question(state, data, at, by, weights, level, units, groups), argument)

    def check_predictions(
        self, groups: Any = None, *, target: str | None = None
    ) -> "pandas.DataFrame":
        """Compare the training data with replicates from the fit, on statistics that suit them.

        Args:
            groups: (rows,) labels, or an argument's name, by which to check the residuals. By
                default, up to three arguments that hold labels or whole numbers that repeat.
            target: The observed site to check. If the model has several and no target, all are.

        Returns:
            A row per statistic: its `observed` and `expected` values, the `p_value` of a replicate
            that is higher, whether that is `flagged` as too extreme, and if so a `finding`.
            If `loo_pit` is left out, `attrs["notes"]` says why.
        """
        from bayesuq._checking.predictive_checks import check_predictions

        return check_predictions(fit_state(self), groups, target)

    def loo(
        self,
        *,
        target: str | None = None,
        max_refits: int | None = None,
        progress: bool | None = None,
    ) -> "HeldOutScores":
        """Score each training row as if it had been left out of the fit.

        The draws are reweighted, and NUTS refits the model for rows where that fails. The
        result's `scheme` says what was left out: a row, an element of a joint Gaussian, or a step
        of a series, which is scored one step ahead.

        Args:
            target: The observed site to score. If the model has several and no target, they are
                scored jointly where they share their rows, and else in turn.
            max_refits: Refit only if at most this many rows need it. By default 25; or none for a
                network, or data of over 100,000 numbers.
            progress: Whether to show the refits' progress; by default, in a terminal or a notebook.

        Raises:
            UnsupportedModelError: The draws cannot be reweighted, or the rows cannot be told apart.
        """
        from bayesuq._checking.loo import loo

        state = fit_state(self)
        scores = loo(state, max_refits, progress, target)
        return replace(scores, get_posterior=partial(as_posterior, state.aimed_at(target)))

    def evidence(self) -> "Evidence":
        """The log marginal likelihood, with its standard error and whether it is reliable.

        Raises:
            UnsupportedModelError: A prior is improper, or the draws do not stand for the posterior.
        """
        from bayesuq._checking.evidence import evidence

        return evidence(fit_state(self))

    def sensitivity(self) -> "pandas.DataFrame":
        """How far each parameter moves when the prior, or the likelihood, is raised to a power.

        Returns:
            A row per parameter: its sensitivity to the `prior` and to the `likelihood`. If the
            first reaches 0.05 it is `flagged`, with the `site` at fault and a `finding`.
        """
        from bayesuq._checking.sensitivity import sensitivity

        return sensitivity(fit_state(self))

    def to_arviz(self) -> "xarray.DataTree":
        """The fit in ArviZ's layout, with prior, predictive and log density groups.

        Plates become labelled dimensions, and a `/` in a name becomes `.`. Independent draws form
        one chain. Masked rows are left out, and the others keep their numbers. Past 100 million
        values, log likelihoods are left out and replicates are thinned.
        """
        from bayesuq._posterior.arviz import to_arviz

        return to_arviz(fit_state(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `bq.load`, ArviZ or xarray. It holds the training data."""
        save_tree(posterior_tree(self), path, "posterior")

    def save_report(
        self, path: str | os.PathLike[str], estimates: Any = None, *, max_refits: int | None = None
    ) -> None:
        """Write one HTML page: the verdict, estimates, traces, checks and a methods paragraph.

        Args:
            path: Of the file.
            estimates: An `Estimate`, a list of them or `{title: Estimate}`, to show first.
            max_refits: As in `loo`. By default nothing is refitted, and no check starts once the
                report has taken as long as the fit did, or 30 seconds if that is longer.
        """
        from bayesuq._report.fit_page import save_fit_report

        save_fit_report(fit_state(self), path, answers=estimates, max_refits=max_refits)

    def __repr__(self) -> str:
        return display.as_text(fit_state(self))

    def _repr_html_(self) -> str:
        return display.as_html(fit_state(self))


def fit_state(posterior: Posterior) -> FitState:
    """A posterior's data, with its public fields as they now stand."""
    return replace(
        posterior._state,  # noqa: SLF001 (the one way in)
        values=posterior.draws,
        diagnostics=posterior.diagnostics,
        info=posterior.info,
        method=posterior.method,
        seconds=posterior.seconds,
    )


class Stacked:
    """A mixture of posteriors, whose `predict` takes `units` as theirs does."""


def predict_new(predictor: Any, data: Any) -> Any:
    """`predictor.predict(data)`, for rows that are known to be other units than the fitted ones."""
    has_units = isinstance(predictor, Posterior | Stacked)
    return predictor.predict(data, units="new") if has_units else predictor.predict(data)


def as_posterior(state: FitState) -> Posterior:
    return Posterior(
        draws=state.values,
        diagnostics=state.diagnostics,
        info=state.info,
        method=state.method,
        seconds=state.seconds,
        _state=state,
    )


def posterior_tree(posterior: Posterior) -> "xarray.DataTree":
    """What a file holds of a posterior."""
    from bayesuq._posterior.format_v1 import to_tree

    return to_tree(fit_state(posterior))


def read_posterior(tree: "xarray.DataTree", model: Model | None) -> Posterior:
    from bayesuq._posterior.format_v1 import from_tree

    return as_posterior(from_tree(tree, model))
