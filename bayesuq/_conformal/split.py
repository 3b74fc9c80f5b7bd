"""Split conformal prediction: regions with guaranteed coverage, from held-out rows."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bayesuq._conformal.bands import band_of, limits_of, tidy
from bayesuq._conformal.cells import Cells
from bayesuq._conformal.columns import look_up, read_groups, read_weights
from bayesuq._conformal.drift import warn_of_drift
from bayesuq._conformal.recalibration import (
    Recalibrated,
    fitted_tree,
    posterior_of,
    read_fitted,
    require_unused,
)
from bayesuq._conformal.scores import (
    SCORES,
    LabelScore,
    Score,
    label_scores,
    observed_scores,
    resolve_score,
)
from bayesuq._errors import DataError
from bayesuq._families.censoring import bounds_of, is_censored, is_missing, with_bounds
from bayesuq._fitted.posterior import Posterior, predict_new
from bayesuq._model.arguments import Model, nest
from bayesuq._posterior.netcdf import save_tree
from bayesuq._predictive.outside import checked_kind, checked_probs
from bayesuq._predictive.predictive import Predictive, Predictor, mixture_of
from bayesuq._predictive.regions import LabelSets, Region, check_level, indexed_like
from bayesuq._seeds import derive_key

if TYPE_CHECKING:
    import xarray


@dataclass(frozen=True, kw_only=True)
class _Options:
    seed: int
    by_class: bool
    never_empty: bool
    group_column: str | None
    weight_column: str | None


@dataclass(kw_only=True, eq=False, repr=False)
class SplitConformal:
    """A calibrated predictor of regions, for any level. Made by `conformalize`.

    Attributes:
        score: The score's settings.

    Examples:
        >>> conformal = bq.conformalize(posterior, held_out)
        >>> narrow, wide = conformal.region(test, level=0.5), conformal.region(test, level=0.95)
        >>> print((narrow.sizes < wide.sizes).all())
        True
    """

    score: Score
    _predictor: Predictor
    _options: _Options
    _cells: Cells
    _y: np.ndarray
    # The scores of the rows that count, by level; under None if they serve every level.
    _scores: dict[float | None, np.ndarray] = field(default_factory=dict)
    # Only a score that follows the level needs the calibration rows again.
    _predictive: Predictive | None = None
    _arguments: dict[str, Any] = field(default_factory=dict)

    def region(
        self, data: Any, level: float = 0.9, *, groups: Any = None, weights: Any = None
    ) -> Region:
        """`Intervals` or `LabelSets` that hold a new row's outcome with probability >= `level`.

        Args:
            data: The rows to predict.
            level: Any level; one calibration serves them all.
            groups: (rows,) each row's group, if calibration had groups and named no column.
            weights: (rows,) each row's weight, likewise, on the calibration weights' scale.

        Warns:
            InferenceWarning: There are too few calibration rows, so some regions are everything.
        """
        check_level(level)
        groups = self._options.group_column if groups is None else groups
        weights = self._options.weight_column if weights is None else weights
        extras = look_up("groups", groups, data), look_up("weights", weights, data)
        region = self._region_of(predict_new(self._predictor, data), level, *extras)
        return indexed_like(region, data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `bq.load`. It holds the fit, its data and calibration rows."""
        save_tree(self._to_tree(), path, "conformal")

    def __repr__(self) -> str:
        return f"SplitConformal(score={self.score}, rows={len(self._cells.groups)})"

    def _region_of(
        self, predictive: Predictive, level: float, groups: Any = None, weights: Any = None
    ) -> Region:
        score = self.score
        band = None if isinstance(score, LabelScore) else band_of(score, predictive, level)
        probs = checked_probs(predictive) if band is None else band.low
        rows, classes = len(probs), probs.shape[-1] if self._options.by_class else 1
        known = self._scores_at(level)
        thresholds = self._cells.thresholds(known, level, (rows, classes), groups, weights)
        if band is not None:
            return tidy(predictive, *band.ends(thresholds[:, 0]))
        scores = label_scores(score, probs, self._options.seed, calibrating=False)
        mask = scores <= thresholds.reshape(rows, *(1,) * (probs.ndim - 2), -1)
        if self._options.never_empty:
            likeliest = np.arange(probs.shape[-1]) == probs.argmax(axis=-1)[..., None]
            mask |= likeliest & ~mask.any(axis=-1, keepdims=True)
        return LabelSets(mask)

    def _scores_at(self, level: float) -> np.ndarray:
        if isinstance(self.score, LabelScore) or None in self._scores:
            return self._scores[None]
        if level not in self._scores:
            if self._predictive is None:
                self._predictive = predict_new(self._predictor, nest(self._arguments))
            scores = band_of(self.score, self._predictive, level).scores(
                self._y, limits_of(self._predictive)
            )
            self._scores[level] = scores[_counted(self._y)]
        return self._scores[level]

    def __getstate__(self) -> dict[str, Any]:
        # A Predictive holds compiled code, and can be made again from the arguments.
        return vars(self) | ({"_predictive": None} if self._arguments else {})

    def _to_tree(self) -> "xarray.DataTree":
        from bayesuq._posterior.packing import pack

        tree = fitted_tree(self._predictor)
        record = {
            "score": [self.score.name, asdict(self.score)],  # type: ignore[call-overload]
            "options": asdict(self._options),
            "recalibrated": isinstance(self._predictor, Recalibrated),
        }
        state = vars(self._cells) | {"scores": self._scores.get(None)}
        state |= {"y": np.ma.filled(self._y, 0), "missing": np.ma.getmaskarray(self._y)}
        if is_censored(self._y).any():
            state["bounds"] = np.stack(bounds_of(self._y))
        tree["conformal"], record["state"] = pack(state)
        tree["calibration_data"], record["arguments"] = pack(self._arguments)
        tree.attrs["conformal"] = json.dumps(record, default=float)
        return tree

    @classmethod
    def _from_tree(cls, tree: "xarray.DataTree", model: Model | None) -> Self:
        from bayesuq._posterior.packing import unpack

        record = json.loads(tree.attrs["conformal"])
        state = unpack(tree, "conformal", record["state"])
        name, settings = record["score"]
        scores = state.pop("scores")
        y: Any = np.ma.masked_array(state.pop("y"), state.pop("missing"))
        if "bounds" in state:
            y = with_bounds(y.data, *state.pop("bounds"))
        return cls(
            score=replace(SCORES[name], **settings),  # type: ignore[type-var]
            _predictor=read_fitted(tree, model, recalibrated=record["recalibrated"]),
            _options=_Options(**record["options"]),
            _cells=Cells(**state),
            _y=y,
            _scores={} if scores is None else {None: scores},
            _arguments=unpack(tree, "calibration_data", record["arguments"]),
        )


def conformalize(
    predictor: Predictor,
    held_out: Any,
    score: str | Score = "auto",
    *,
    seed: int = 0,
    by_class: bool = False,
    groups: Any = None,
    weights: Any = None,
    never_empty: bool = False,
) -> SplitConformal:
    """Calibrate any predictor's regions on held-out rows, however wrong its model is.

    The guarantee needs calibration rows and new rows to be exchangeable. Missing outcomes are
    left out. A censored one counts as the strangest that it could be, so that regions cover the
    true values; where too many are censored on one side, intervals have no end on that side.

    Args:
        predictor: A `Posterior`, a recalibrated one, or any object with `predict` and `observed`.
        held_out: Rows with their targets, that the predictor has not seen.
        score: `"absolute"`, `"scaled"` or `"cqr"` for numbers; `"lac"`, `"aps"`, `"aps_classic"`
            or `"raps"` for labels; or settings, such as `bq.RAPS(penalty=0.1)`. `"auto"` is
            `bq.CQR(level=0.9, relative=True)` or `bq.LAC()`.
        seed: For randomised scores.
        by_class: Whether to guarantee coverage within each class.
        groups: (rows,) groups, or their column's name, to guarantee coverage within each.
        weights: (rows,) ratios of the new inputs' density to the held-out inputs', up to a
            constant, or their column's name: for covariate shift (Tibshirani et al. 2019).
        never_empty: Whether to give an empty label set its likeliest label, which adds coverage.

    Raises:
        DataError: A setting does not suit the target, or the fit or `recalibrate` used the rows.

    Warns:
        InferenceWarning: A few rows equal training rows, perhaps by chance; or
            the scores trend or are autocorrelated in row order, as in a drifting series.

    Examples:
        >>> region = bq.conformalize(posterior, held_out).region({"x": [1.0]}, level=0.9)
        >>> region.lower.round(), region.upper.round()
        (array([2.]), array([4.]))
    """
    if not isinstance(predictor, Predictor):
        raise DataError(
            "conformalize needs an object with predict and observed, such as the result of "
            f"bq.fit; got a {type(predictor).__name__}."
        )
    derive_key(seed)
    predictive, y = (
        predict_new(predictor, held_out),
        np.ma.array(predictor.observed(held_out), copy=True),
    )
    score = resolve_score(score, checked_kind(predictive))
    if by_class and (predictive.kind != "categorical" or y.ndim != 1):
        raise DataError("by_class needs a target with one label per row. Use groups= instead.")
    counted = _counted(y)
    if not counted.any():
        raise DataError("No calibration row has an observed target. Pass rows with their targets.")
    require_unused(predictor, held_out)
    codes, names, ratios = np.zeros(len(y), int), None, None
    if groups is not None:
        codes, names = read_groups(look_up("groups", groups, held_out), len(y))
    if weights is not None:
        ratios = read_weights(look_up("weights", weights, held_out), len(y))[counted]
        if not ratios.any():
            raise DataError("Every calibration row's weight is 0. Pass ratios of densities.")
    if isinstance(score, LabelScore):
        found = observed_scores(score, checked_probs(predictive), y, seed)[counted]
    else:
        found = band_of(score, predictive, 0.9).scores(y, limits_of(predictive))[counted]
    follows_level = getattr(score, "level", 0.9) is None
    labels = y.filled(0).astype(int) if by_class else np.zeros(len(y), int)
    cells = Cells(codes[counted], names, labels[counted], ratios)
    classes = y[counted] if predictive.kind == "categorical" and y.ndim == 1 else None
    order_cells = cells.groups * (labels.max() + 1) + cells.labels
    warn_of_drift(found.reshape(len(found), -1).max(axis=1), order_cells, classes)
    is_remade = follows_level and isinstance(posterior_of(predictor), Posterior)
    return SplitConformal(
        score=score,
        _predictor=predictor,
        _options=_Options(
            seed=int(seed),
            by_class=bool(by_class),
            never_empty=bool(never_empty),
            group_column=groups if isinstance(groups, str) else None,
            weight_column=weights if isinstance(weights, str) else None,
        ),
        _cells=cells,
        _y=y,
        _scores={0.9 if follows_level else None: found},
        _predictive=predictive if follows_level else None,
        _arguments=mixture_of(predictive).components.rows.arguments.values if is_remade else {},
    )


def _counted(y: np.ndarray) -> np.ndarray:
    return ~is_missing(y).all(axis=tuple(range(1, y.ndim)))


def region_of(conformal: SplitConformal, predictive: Predictive, level: float) -> Region:
    """`conformal.region` on rows that have been predicted already."""
    return conformal._region_of(predictive, level)  # noqa: SLF001 (the one way in)
