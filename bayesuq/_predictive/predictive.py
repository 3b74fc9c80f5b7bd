"""The predictive distribution of new rows: a mixture of distributions, one per draw."""

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

import numpy as np

from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._families.censoring import is_missing
from bayesuq._model.bound import BoundModel
from bayesuq._model.indexes import refuse_reordered
from bayesuq._predictive.components import Components, NumberBlock, build_components
from bayesuq._predictive.family import Family
from bayesuq._predictive.labels import Labels, normalise
from bayesuq._predictive.mixture import DrawMixture, Kind, WholeMixture
from bayesuq._predictive.outside import OutsideNumbers, checked_kind, checked_probs
from bayesuq._predictive.regions import (
    Intervals,
    LabelSets,
    Region,
    as_labels,
    as_outcomes,
    check_level,
    read_outcomes,
)
from bayesuq._predictive.variance import balanced_draws
from bayesuq._queries.query import Query
from bayesuq._runtime.code_hash import digest
from bayesuq._seeds import derive_key, generator

_KEPT_QUANTILES = 8


class Predictive:
    """The distribution of the target on new rows. Get one from `posterior.predict(data)`.

    Shapes are written (rows, ...), where ... is the shape of one row's target. A moment that is
    infinite is `inf`, and one that is undefined is NaN.

    Examples:
        >>> predictive = posterior.predict({"x": [0.0, 1.0]})
        >>> predictive.mean.round(), predictive.std.round(1)
        (array([1., 3.]), array([0.5, 0.5]))
        >>> predictive.sample(1000, seed=0).shape
        (1000, 2)
        >>> predictive.region(level=0.9).contains([1.0, 1.0])
        array([ True, False])
    """

    def __init__(self, mixture: Any, index: Any = None) -> None:
        self._mixture, self._shape, self._index = mixture, mixture.shape, index
        self._quantiles: dict[float, np.ndarray] = {}

    def __repr__(self) -> str:
        draws = self._mixture.num_draws
        return f"Predictive(kind={self.kind!r}, rows={self._shape[0]}, draws={draws})"

    @property
    def kind(self) -> Kind:
        """What the target is. Bernoulli and ordinal targets are categorical."""
        return self._mixture.kind

    @property
    def mean(self) -> np.ndarray:
        """(rows, ...) the expected outcome; of a categorical target, the expected label."""
        return self._statistic("mean")

    @property
    def std(self) -> np.ndarray:
        """(rows, ...) the standard deviation of the outcome, noise included."""
        return np.sqrt(self._statistic("variance"))

    @property
    def means(self) -> np.ndarray:
        """(draws, rows, ...) the expected outcome under each draw, which has its own new groups."""
        return self._by_draw("means")

    @property
    def aleatoric_variance(self) -> np.ndarray:
        """(rows, ...) the variance that would remain if the parameters were known."""
        return self._statistic("aleatoric_variance")

    @property
    def epistemic_variance(self) -> np.ndarray:
        """(rows, ...) the variance of the expected outcome between draws."""
        return self._statistic("epistemic_variance")

    @property
    def probs(self) -> np.ndarray:
        """(rows, ..., classes) the probability of each label of a categorical target."""
        self._require_labels("probs", "log_prob or cdf")
        return np.exp(self._mixture.log_probs)

    @property
    def draw_probs(self) -> np.ndarray:
        """(draws, rows, ..., classes) the probability of each label under each draw."""
        self._require_labels("draw_probs", "means")
        return self._by_draw("draw_probs")

    @property
    def aleatoric_entropy(self) -> np.ndarray:
        """(rows, ...) the mean entropy of a categorical target within a draw, in nats."""
        self._require_labels("aleatoric_entropy", "aleatoric_variance")
        return self._statistic("aleatoric_entropy")

    @property
    def epistemic_entropy(self) -> np.ndarray:
        """(rows, ...) the mutual information of a categorical target and the draw, in nats."""
        self._require_labels("epistemic_entropy", "epistemic_variance")
        return self._statistic("epistemic_entropy")

    def log_prob(self, y: Any) -> np.ndarray:
        """(rows,) the log density, or log probability, of the outcomes `y` (rows, ...).

        A censored outcome from `observed` gets the log probability of its bounds. Other masked
        coordinates are integrated out, and a row with none left is masked in the result.
        """
        refuse_reordered(y, self._index)
        outcomes = read_outcomes(y, self._shape)
        if self.kind == "categorical":
            as_labels(y, self._mixture.log_probs.shape)
        result = self._mixture.collect(lambda chunk, rows: chunk.log_prob(outcomes[rows]))
        return _checked(result, is_missing(y).reshape(len(result), -1).all(axis=1), "density")

    def cdf(self, y: Any) -> np.ndarray:
        """(rows, ...) P(outcome <= y) in each coordinate, for `y` (rows, ...) or one number.

        Further axes in front are a grid: `cdf(times[:, None])` is (times, rows).
        """
        refuse_reordered(y, self._index)
        if (grid := _as_grid(y, self._shape)) is not None:
            points = grid.reshape(-1, *self._shape)
            found = self._mixture.collect(
                lambda chunk, rows: np.stack([chunk.cdf(each[rows]) for each in points]), axis=1
            )
            _checked(found.sum(axis=0), np.zeros(self._shape, bool), "CDF")
            return found.reshape(grid.shape)
        if np.ndim(y) == len(self._shape) == 1 and np.shape(y) != self._shape:
            raise DataError(
                f"y has shape {np.shape(y)}, and the predictive has shape {self._shape}. Pass a "
                "value for each row; or for a grid of values, y[:, None]."
            )
        values, missing = as_outcomes(
            np.full(self._shape, y) if np.ndim(y) == 0 else y, self._shape
        )
        return _checked(
            self._mixture.collect(lambda chunk, rows: chunk.cdf(values[rows])), missing, "CDF"
        )

    def quantile(self, q: Any) -> np.ndarray:
        """(*q.shape, rows, ...) the least values at which the CDF reaches each `q`."""
        levels = np.asarray(q)
        if not (
            levels.size and levels.dtype.kind in "iuf" and ((levels >= 0) & (levels <= 1)).all()
        ):
            raise DataError(f"q must hold probabilities between 0 and 1; got {q!r}.")
        wanted = [float(p) for p in levels.flat]
        known = dict(self._quantiles)
        if new := [p for p in dict.fromkeys(wanted) if p not in known]:
            found = self._mixture.collect(
                lambda chunk, _: np.stack([*map(chunk.quantile, new)]), axis=1
            )
            known.update(zip(new, found, strict=True))
            self._quantiles = dict(list(known.items())[-_KEPT_QUANTILES:])
        return np.stack([known[p] for p in wanted]).reshape(*levels.shape, *self._shape)

    def sample(self, num_samples: int = 1000, *, seed: int = 0) -> np.ndarray:
        """(num_samples, rows, ...) outcomes. One sample uses one draw for all rows.

        Two predictions from one fit use the same draws for the same `seed`, so their difference is
        a contrast. Their noise is independent unless all the data passed are the same. They share
        new groups only if they hold the same set of unseen labels.
        """
        return np.concatenate(list(sample_chunks(_jointly(self), num_samples, seed)), axis=1)

    def region(self, level: float = 0.9) -> Region:
        """A region that holds each row's outcome with probability at least `level`.

        Numbers get equal-tailed `Intervals`; labels get `LabelSets` of the likeliest ones. A
        vector's coordinates share the probability left out, so that its whole box holds `level`.
        """
        check_level(level)
        outside = (1 - float(level)) / math.prod(self._shape[1:])
        if self.kind != "categorical":
            return Intervals(*self.quantile([outside / 2, 1 - outside / 2]), index=self._index)
        probs = self.probs
        order = np.argsort(-probs, axis=-1, kind="stable")
        ranked = np.take_along_axis(probs, order, axis=-1)
        mask = np.empty(probs.shape, bool)
        np.put_along_axis(
            mask, order, ranked.cumsum(axis=-1) - ranked < 1 - outside - 1e-12, axis=-1
        )
        return LabelSets(mask, index=self._index)

    def _statistic(self, name: str) -> np.ndarray:
        if name not in self._mixture.summary:
            raise _not_given("std" if name == "variance" else name)
        return self._mixture.summary[name].copy()

    def _by_draw(self, name: str) -> np.ndarray:
        def first_variant(chunk: Any, _: slice) -> np.ndarray:
            # An average over a new group's variants would hide its spread.
            if not hasattr(chunk, name):
                raise _not_given(name)
            return getattr(chunk, name)()[:, 0]

        is_drawn = (
            isinstance(self._mixture, DrawMixture) and self._mixture.components.rows.has_new_members
        )
        return mixture_of(_jointly(self) if is_drawn else self).collect(first_variant, axis=1)

    def _require_labels(self, name: str, instead: str) -> None:
        if self.kind != "categorical":
            raise UnsupportedModelError(
                f"{name} is for categorical targets, and this one is {self.kind}. Use {instead}."
            )


def predictive_of(
    bound: BoundModel,
    rows: Query,
    positions: np.ndarray,
    *,
    key: np.ndarray,
    anchors: np.ndarray | None = None,
    anchor_index: np.ndarray | None = None,
    new_labels: tuple[str, ...] = (),
) -> Predictive:
    components = build_components(bound, rows, positions, key, anchors, anchor_index)
    components = replace(components, new_labels=new_labels)
    return Predictive(DrawMixture(components, _family_of(components)))


def _family_of(components: Components) -> Family | None:
    first = next(components.blocks(next(components.chunks())))
    return Family(first) if isinstance(first.content, NumberBlock) else None


def _jointly(predictive: Predictive) -> Predictive:
    """The same predictive, of which each draw is joint over all rows."""
    mixture = mixture_of(predictive)
    if not isinstance(mixture, DrawMixture):
        return predictive
    if (components := mixture.components.jointly()) is mixture.components:
        return predictive
    return Predictive(DrawMixture(components, _family_of(components), mixture.factor))


def as_predictive(predictive: Any) -> Predictive:
    """Another library's predictions as a `Predictive`, which refuses what they do not give."""
    if isinstance(predictive, Predictive):
        return predictive
    if (kind := checked_kind(predictive)) != "categorical":
        numbers = OutsideNumbers(predictive)
        return Predictive(WholeMixture(numbers, kind, numbers.mean.shape))
    with np.errstate(divide="ignore"):
        labels = Labels(normalise(np.log(checked_probs(predictive))))
    return Predictive(WholeMixture(labels, kind, labels.log_probs.shape[:-1]))


def mixture_of(predictive: Predictive) -> Any:
    """Its `Mixture`: a `DrawMixture` if it comes from a posterior."""
    return predictive._mixture  # noqa: SLF001 (the one way in)


def under_draws(predictive: Predictive, draws: np.ndarray) -> Predictive:
    mixture = mixture_of(predictive)
    return Predictive(replace(mixture, components=mixture.components.subset(draws), kept={}))


def on_rows(predictive: Predictive, indices: np.ndarray) -> Predictive:
    mixture = mixture_of(predictive)
    return Predictive(replace(mixture, components=mixture.components.on_rows(indices), kept={}))


def component_log_probs(predictive: Predictive, y: Any) -> np.ndarray:
    """(components, rows) the log likelihood of `y` under each; 0 where it is missing."""
    mixture = mixture_of(predictive)
    outcomes = read_outcomes(y, mixture.shape)
    return mixture.collect(lambda chunk, rows: chunk.component_log_probs(outcomes[rows]), axis=1)


def sample_chunks(predictive: Predictive, count: int, seed: int) -> Iterator[np.ndarray]:
    """What `sample` returns, as (count, rows in a chunk, ...) pieces in row order."""
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise DataError(f"num_samples must be a whole number of at least 1; got {count!r}.")
    mixture = mixture_of(predictive)
    draws = balanced_draws(generator(derive_key(seed, "draws")), mixture.num_draws, count)
    components = mixture.components if isinstance(mixture, DrawMixture) else None
    labels = components.new_labels if components else ()
    rows_id = "".join([digest(components.inputs).text, *labels]) if components else ""
    keys = np.stack([derive_key(seed, "groups", *labels), derive_key(seed, "latents", rows_id)])
    for chunk, rows in mixture.chunks():
        yield chunk.sample(draws, keys, derive_key(seed, "outcomes", rows_id, rows.start))


@runtime_checkable
class Predictor(Protocol):
    """Whatever predicts rows and reads their outcomes, as a `Posterior` does.

    Examples:
        >>> from types import SimpleNamespace
        >>> class Line:
        ...     def predict(self, data):
        ...         return SimpleNamespace(kind="continuous", mean=1 + 2 * np.asarray(data["x"]))
        ...     def observed(self, data):
        ...         return np.asarray(data["y"])
        >>> bq.conformalize(Line(), held_out, "absolute").region({"x": [0.0]}).contains([1.0])
        array([ True])
    """

    def predict(self, data: Any) -> Predictive:
        """The predictive distribution of the rows of `data`."""

    def observed(self, data: Any) -> np.ndarray:
        """(rows, ...) the outcomes in `data`; a masked array if some are missing."""


def _as_grid(y: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    """(*grid, rows, ...) values, if `y` has axes of its own."""
    if shape == (1,) and np.ndim(y) == 1 and len(y) > 1:
        y = np.reshape(np.asarray(y), (-1, 1))
    if (spare := np.ndim(y) - len(shape)) <= 0:
        return None
    if np.shape(y) == (*shape, 1):
        raise DataError(
            f"y has shape {np.shape(y)}, so it could be one value for each row, or a grid. Flatten "
            f"it; or broadcast a grid to (points, {', '.join(map(str, shape))})."
        )
    try:
        grid = np.broadcast_to(np.asarray(y, float), (*np.shape(y)[:spare], *shape))
    except (TypeError, ValueError):
        grid = np.array(np.nan)
    if not grid.size or np.isnan(grid).any() or np.ma.is_masked(y):
        raise DataError(
            f"A grid must hold numbers, none missing, whose last axes broadcast to the rows' shape "
            f"{shape}, as times[:, None] does; got shape {np.shape(y)}."
        )
    return grid


def _not_given(name: str) -> DataError:
    return DataError(
        f"This predictive has no `{name}`: it comes from a predictor that gives none, or is a "
        "recalibrated mixture of models. Add it to what that predictor's predict returns."
    )


def _checked(values: np.ndarray, missing: np.ndarray, name: str) -> np.ndarray:
    broken = np.isnan(values) & ~missing
    if broken.any():
        raise InferenceError(
            f"The likelihood's {name} is NaN in row {np.argwhere(broken)[0, 0]}. Check that row's "
            "inputs and outcome, and the fit's diagnostics."
        )
    return np.ma.masked_array(values, missing) if missing.any() else values
