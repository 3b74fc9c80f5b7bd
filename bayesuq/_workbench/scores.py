"""One predictive distribution scored on one test set."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import entr

from bayesuq import metrics
from bayesuq._conformal.split import region_of
from bayesuq._errors import DataError
from bayesuq._families.censoring import bounds_of, is_censored, is_missing
from bayesuq._predictive.predictive import Predictive, on_rows, sample_chunks
from bayesuq._predictive.regions import LabelSets
from bayesuq._report.results import CURVE_LEVELS, influence, mean_and_error
from bayesuq._seeds import derive_key, generator
from bayesuq.metrics._calibration import bin_index, top_label
from bayesuq.metrics._scores import brier_rows, crps_rows, interval_score_rows

NUM_SAMPLES = 2000
# Past this many rows, a mean over rows needs neither all of them nor as many samples of each.
MANY_ROWS = 10_000
_LEAST_SAMPLES = 256
_NUM_QUANTILES = 100
# With more, Bonferroni's correction would lift even the smallest resampled p-value past 1%.
_MAX_TESTED_ENTRIES = 8
_BY_ENTRY = ("rmse", "crps", "interval_score", "accuracy", "brier", "ece", "overconfidence")


@dataclass
class Scores:
    """What one method earned on one test set.

    Attributes:
        keep: (test rows,) which rows have an outcome.
        present: (kept rows, entries) which of a row's outcomes are known; `None` if all are.
        columns: Entries of the table.
        rows: Arrays with an entry per kept row, behind the columns and the report's plots.
        outline: The predictive in brief, for distances; see `outline`.
    """

    keep: np.ndarray
    present: np.ndarray | None = None
    columns: dict[str, float] = field(default_factory=dict)
    rows: dict[str, np.ndarray] = field(default_factory=dict)
    outline: np.ndarray = field(init=False)

    def add(self, name: str, values: np.ndarray) -> None:
        """Add the column that is the mean of (kept rows, ...) values, with its standard error."""
        self.rows[name] = means = per_row(values)
        if (present := self.present) is not None:
            counts = present.sum(axis=1)
            if np.size(values) == present.size:
                own = np.where(present, np.reshape(values, present.shape), 0)
                self.rows[name] = means = own.sum(axis=1) / counts
            means = pooled(name, means, counts)
        mean, error = mean_and_error(influence(name, means))
        self.columns |= {name: mean, f"{name}_se": error}

    def add_region(self, prefix: str, region: Any, y: np.ndarray) -> None:
        if not has_censored_rows(y):
            self.add(f"{prefix}coverage", self.kept(region.contains(y)))
        self.add(f"{prefix}region_size", self.kept(region.sizes))
        if hasattr(region, "mask"):
            self.add(f"{prefix}empty_rate", self.kept(region.sizes) == 0)

    def kept(self, values: np.ndarray) -> np.ndarray:
        return np.ma.getdata(values)[self.keep]


def without_errors(columns: dict[str, float]) -> dict[str, float]:
    """The columns that do not take the rows for independent."""
    return {n: v for n, v in columns.items() if not n.endswith(("_se", "_p", "ece_floor"))}


def scored_rows(y: np.ndarray) -> np.ndarray:
    return ~is_missing(y).reshape(len(y), -1).all(axis=1)


def pooled(name: str, means: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Values by row whose mean is that of all entries, from rows' means of `counts` entries."""
    if name not in _BY_ENTRY or not np.ptp(counts) or not np.isfinite(means).all():
        return means
    overall = np.average(means, weights=counts)
    return overall + (means - overall) * counts / counts.mean()


def has_censored_rows(y: np.ndarray) -> bool:
    """If so, only the likelihood can score all rows; the exact ones are a biased sample."""
    return bool(is_censored(y)[scored_rows(y)].any())


def per_row(values: np.ndarray) -> np.ndarray:
    """The mean over a vector target's entries, so that rows stay the independent unit."""
    return np.asarray(values, dtype=float).reshape(len(values), -1).mean(axis=1)


def score(predictive: Predictive, y: np.ndarray, level: float, seed: int) -> Scores:
    """Every column that needs no reference and no calibration rows."""
    present = ~is_missing(y).reshape(len(y), -1)[scored_rows(y)]
    scores = Scores(scored_rows(y), None if present.all() else present)
    scores.add("nll", -scores.kept(predictive.log_prob(y)))
    region = predictive.region(level=level)
    scores.add_region("", region, y)
    if isinstance(region, LabelSets):
        _score_classes(scores, predictive, y, seed)
    else:
        _score_numbers(scores, predictive, y, seed)
        if not has_censored_rows(y):
            ends = scores.kept(region.lower), scores.kept(region.upper)
            scores.add(
                "interval_score", interval_score_rows(*ends, scores.kept(np.ma.filled(y, 0)), level)
            )
    return scores


def score_conformal(
    scores: Scores, conformal: Any, predictive: Predictive, y: np.ndarray, level: float, rows: int
) -> None:
    """Add the conformal columns, from a predictor that was calibrated on `rows` rows."""
    scores.add_region("conformal_", region_of(conformal, predictive, level), y)
    if has_censored_rows(y):
        return
    # Past rows / (rows + 1) a conformal region is everything.
    scores.rows["conformal_curve"] = np.column_stack(
        [
            scores.kept(region_of(conformal, predictive, other).contains(y))
            if other * (rows + 1) <= rows
            else np.ones(scores.keep.sum(), dtype=bool)
            for other in CURVE_LEVELS
        ]
    )


def outline(predictive: Predictive, keep: np.ndarray, num_samples: int, seed: int) -> np.ndarray:
    """(rows, entries, classes) probabilities, or (rows, entries, 100) quantiles.

    The rows are the kept ones, or `MANY_ROWS` of them that are the same for every method.
    """
    if len(keep) > MANY_ROWS:
        chosen = generator(derive_key(0, "outline")).permutation(np.flatnonzero(keep))[:MANY_ROWS]
        predictive, keep = on_rows(predictive, np.sort(chosen)), np.ones(len(chosen), bool)
    if predictive.kind == "categorical":
        probs = predictive.probs[keep]
        return probs.reshape(len(probs), -1, probs.shape[-1])
    chunks = sample_chunks(predictive, num_samples, seed)
    return np.concatenate([_quantiles(np.sort(chunk, axis=0)) for chunk in chunks])[keep]


def uncertainties(predictive: Predictive, keep: Any = slice(None)) -> dict[str, np.ndarray]:
    """(kept rows,) the epistemic and the total uncertainty, by the AUROC that each decides."""
    found = {}
    if predictive.kind == "categorical":
        found["ood_auroc_total"] = entr(predictive.probs).sum(axis=-1)
        with suppress(DataError):  # Another library's predictive may lack any of these.
            # A single draw's is rounding error, which must not rank the rows.
            found["ood_auroc"] = predictive.epistemic_entropy.round(12)
    else:
        with suppress(DataError):
            found["ood_auroc_total"] = predictive.std
        with suppress(DataError):
            found["ood_auroc"] = predictive.epistemic_variance
    found = {column: per_row(values[keep]) for column, values in found.items()}
    return {column: values for column, values in found.items() if not np.isnan(values).any()}


def _quantiles(ordered: np.ndarray) -> np.ndarray:
    """Stopping at 0.5% and 99.5% keeps W1 finite, and its floor steady, under any tails."""
    places = ((np.arange(_NUM_QUANTILES) + 0.5) / _NUM_QUANTILES * len(ordered)).astype(int)
    picked = ordered[places].reshape(_NUM_QUANTILES, ordered.shape[1], -1)
    return np.moveaxis(picked, 0, -1).astype(float)


def _score_numbers(scores: Scores, predictive: Predictive, y: np.ndarray, seed: int) -> None:
    outcome = np.ma.filled(y, 0).astype(float)
    lower, upper = bounds_of(y)
    # A censored outcome lies above its lower bound, so samples at that bound are below it.
    lower = np.where(lower < upper, np.nextafter(lower, np.inf), lower)
    crps, quantiles, ranks, start = [], [], [], 0
    count = int(np.clip(NUM_SAMPLES * MANY_ROWS // len(y), _LEAST_SAMPLES, NUM_SAMPLES))
    for chunk in sample_chunks(predictive, count, seed):
        ordered, here = np.sort(chunk, axis=0), slice(start, start + chunk.shape[1])
        crps.append(crps_rows(ordered, outcome[here]))
        if len(y) <= MANY_ROWS:
            quantiles.append(_quantiles(ordered))
        ends = ordered < lower[here], ordered <= upper[here]
        ranks.append(np.stack([end.sum(axis=0) for end in ends], -1))
        start = here.stop
    scores.outline = (
        scores.kept(np.concatenate(quantiles))
        if quantiles
        else outline(predictive, scores.keep, NUM_SAMPLES, seed)
    )
    rank = scores.kept(np.concatenate(ranks)).reshape(scores.keep.sum(), -1, 2)
    below, up_to = rank[..., 0] / (count + 1), (rank[..., 1] + 1) / (count + 1)
    pit = metrics.randomized_pit(below, up_to, seed=seed).reshape(len(rank), -1)
    present = np.ones(pit.shape, bool) if scores.present is None else scores.present
    scores.rows["pit"] = pit if present.all() else pit[present][:, None]
    columns = [column[known] for column, known in zip(pit.T, present.T, strict=True) if known.any()]
    scores.columns["calibration_p"] = _combined([*map(metrics.pit_test, columns)])
    if has_censored_rows(y):
        return
    scores.add("rmse", scores.kept((predictive.mean - outcome) ** 2))
    scores.add("crps", scores.kept(np.concatenate(crps)))
    # Spreading each rank evenly over its step keeps few samples from adding coverage.
    jumps = (rank + generator(derive_key(seed, "curve")).random((*pit.shape, 1))) / (count + 1)
    # An equal-tailed interval holds an outcome just when the CDF's jump there meets its middle.
    # The entries of a vector share the probability that is left out, as in `Predictive.region`.
    scores.rows["curve"] = np.column_stack(
        [
            ((jumps[..., 1] >= tail) & (jumps[..., 0] < 1 - tail) | ~present).all(axis=1)
            for tail in (1 - np.array(CURVE_LEVELS)) / (2 * pit.shape[1])
        ]
    )


def _score_classes(scores: Scores, predictive: Predictive, y: np.ndarray, seed: int) -> None:
    scores.outline = outline(predictive, scores.keep, NUM_SAMPLES, seed)
    rows, (_, entries, classes) = scores.keep.sum(), scores.outline.shape
    probs = scores.kept(predictive.probs).reshape(-1, classes)
    labels = scores.kept(np.ma.filled(y, 0)).astype(int).ravel()
    known = np.ones(len(labels), bool) if scores.present is None else scores.present.ravel()
    confidence, hits = top_label(probs, labels)
    scores.add("accuracy", hits.reshape(rows, entries))
    scores.add("brier", brier_rows(probs, labels).reshape(rows, entries))
    # Given the sign of each bin's gap, the ECE is a mean over rows like the others.
    index = bin_index(confidence, 15, "equal_width")
    signs = np.sign(np.bincount(index, (hits - confidence) * known))
    scores.add("ece", (signs[index] * (hits - confidence)).reshape(rows, entries))
    scores.columns["ece_floor"] = metrics.ece_floor(probs[known], seed=seed)
    scores.add("overconfidence", (confidence - hits).reshape(rows, entries))
    entry_of = np.where(known, np.arange(len(labels)) % entries, -1)
    tested = np.unique(entry_of[known])[:: -(-entries // _MAX_TESTED_ENTRIES)]
    scores.columns["calibration_p"] = _combined(
        [
            metrics.calibration_test(probs[entry_of == e], labels[entry_of == e], seed=seed)
            for e in tested
        ]
    )
    width = entries if known.all() else 1
    scores.rows["probs"] = probs[known].reshape(-1, width, classes)
    scores.rows["labels"] = labels[known].reshape(-1, width)
    scores.rows["curve"] = np.column_stack(
        [scores.kept(predictive.region(level=level).contains(y)) for level in CURVE_LEVELS]
    )


def _combined(tests: list[metrics.Significance]) -> float:
    """Bonferroni's p-value over a vector target's entries, which need not be independent."""
    return min(1.0, len(tests) * min(test.p_value for test in tests))
