"""Distances to the reference, each with its noise floor.

A floor is the distance that an exact method with as many draws would show. One half of the
reference's draws is held against a subset of the other half that has half the method's number of
draws; halving both sides raises the noise by a factor of sqrt(2), which is divided out.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesuq._posterior.record import FitState
from bayesuq._predictive.predictive import Predictive, under_draws
from bayesuq._report.results import Element, mean_and_error
from bayesuq._report.tolerances import differs
from bayesuq._seeds import derive_key, generator
from bayesuq._workbench.held_out import HeldOut
from bayesuq._workbench.scores import NUM_SAMPLES, outline, scored_rows, without_errors

MIN_DRAWS = 16
_BLOCKS = 8
_MAX_CHAINS = 8
# Past this kurtosis a few draws decide the sd, and no floor could be trusted.
_MAX_KURTOSIS = 10


class Likeness(NamedTuple):
    """As much of a fit as distances need.

    Attributes:
        draws: Of the sites to compare; none for a network.
        outlines: Of its predictions, by test set.
        unmixed_chains: How many chains it has, if their predictions are not shown to agree.
    """

    num_draws: int
    draws: Mapping[str, np.ndarray]
    outlines: Mapping[str, np.ndarray]
    unmixed_chains: int = 0


def unmixed_chains(state: FitState) -> int:
    """For `Likeness`. Chains that are known to miss a mode are no measure of their own error."""
    diagnostics = state.diagnostics
    misses = any(check.name == "missed_mass" and not check.passed for check in diagnostics.checks)
    return state.draws.num_chains * (diagnostics.prediction_verdict != "ok" and not misses)


class Yardstick:
    """Measures fits against the reference. `notes` say what it measures differently, or cannot."""

    def __init__(self, reference: Likeness, predictor: Any, held_out: HeldOut, seed: int) -> None:
        self._tests, self._parameters, self._predictions = held_out.names, None, {}
        self._is_series, self._between = held_out.is_series, {}
        self._shapes = {test: base.shape for test, base in reference.outlines.items()}
        self.notes: list[str] = []
        if reference.draws:
            # Classes are drawn exactly given the rest, and a nearly certain one has no steady sd.
            continuous = [n for n, draws in reference.draws.items() if draws.dtype.kind == "f"]
            found = ParameterYardstick(reference.draws, continuous, seed)
            if reference.num_draws < MIN_DRAWS or not found.elements:
                self.notes.append("The reference has too few distinct draws to compare parameters.")
            else:
                self._parameters = found
                if sites := sorted({found.elements[i].site for i in np.flatnonzero(found.heavy)}):
                    self.notes.append(
                        f"Tails in {', '.join(sites)} are too heavy for a steady mean and sd, so "
                        "there the median and half the width of the central 68% stand in for them."
                    )
        for test, base in reference.outlines.items():
            keep = scored_rows(held_out.tests[test][1])
            self._predictions[test] = PredictionYardstick(
                held_out.predict(predictor, test), base, keep, reference.num_draws, seed
            )
            self._between[test] = self._predictions[test].between_chains(reference.unmixed_chains)
            if keep.sum() > len(base):
                self.notes.append(
                    f"Distances between predictions are measured on a random {len(base):,} of the "
                    "test rows. Scores use all of them."
                )

    def measure(self, fit: Likeness) -> tuple[dict[str, dict[str, float]], dict[str, Any]]:
        """The columns by test set, and the fields of a `FitRecord` that say what is off."""
        shared, details = (
            self._parameters.measure(fit.draws) if self._parameters and fit.draws else ({}, {})
        )
        columns = {test: dict(shared) for test in self._tests}
        for test in self._predictions.keys() & fit.outlines.keys():
            if fit.outlines[test].shape != self._shapes[test]:
                continue
            found = self._predictions[test].measure(fit.outlines[test], fit.num_draws)
            columns[test] |= without_errors(found) if self._is_series else found
            columns[test] |= self._between[test]
        return columns, details


def _halves(
    total: int, num_draws: int, seed: int, repeats: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Indices of stand-ins for the method and for the reference, from disjoint blocks.

    Whole blocks of consecutive draws keep a chain's autocorrelation in the floor.
    """
    random = generator(derive_key(seed, "floor"))
    blocks = np.arange(total - total % _BLOCKS).reshape(_BLOCKS, -1)
    for _ in range(repeats if total >= MIN_DRAWS else 0):
        first, second = random.permutation(blocks).reshape(2, -1)
        # A point estimate has no sampling noise of its own.
        size = len(first) if num_draws == 1 else max(2, num_draws // 2)
        yield random.permutation(first)[:size], second


class ParameterYardstick:
    """Measures draws against the reference's, over the elements of the latent sites that vary."""

    def __init__(self, draws: Mapping[str, np.ndarray], sites: list[str], seed: int) -> None:
        self._sites, self._seed = sites, seed
        values = self._matrix(draws)
        self._varying = np.ptp(values, axis=0) > 1e-12 * np.abs(values).max(axis=0)
        self._values = values[:, self._varying]
        elements = [
            Element(site, position) for site in sites for position in range(draws[site][0].size)
        ]
        self.elements = [elements[column] for column in np.flatnonzero(self._varying)]
        with np.errstate(over="ignore", invalid="ignore"):
            scores = (self._values - self._values.mean(axis=0)) / self._values.std(axis=0)
            steady = ((scores * scores) ** 2).mean(axis=0) <= _MAX_KURTOSIS
        self.heavy = ~steady & (np.ptp(np.quantile(self._values, [0.16, 0.84], axis=0), axis=0) > 0)
        self._summary = self._summarise(self._values)
        self._floors: dict[int, dict[str, float]] = {}

    def measure(self, draws: Mapping[str, np.ndarray]) -> tuple[dict[str, float], dict[str, Any]]:
        """The columns, and the fields of a `FitRecord` that say which elements are off."""
        values = self._matrix(draws)[:, self._varying]
        errors, log_ratios = self._gaps(self._summarise(values), self._summary)
        worst_mean, worst_sd = np.argmax(errors), np.argmax(np.abs(log_ratios))
        columns = {
            "mean_error": float(errors[worst_mean]),
            "sd_ratio": float(np.exp(log_ratios[worst_sd])),
            **self._floor(min(len(values), len(self._values))),
        }
        wrong = differs("mean_error", errors, columns["mean_error_floor"])
        wrong |= differs("sd_ratio", np.exp(log_ratios), columns["sd_ratio_floor"])
        return columns, {
            "worst_mean": self.elements[worst_mean],
            "worst_sd": self.elements[worst_sd],
            "num_compared": len(self.elements),
            "num_wrong": int(wrong.sum()),
        }

    def _floor(self, num_draws: int) -> dict[str, float]:
        if num_draws not in self._floors:
            worst = [
                np.abs(self._gaps(*(self._summarise(self._values[half]) for half in halves))).max(1)
                for halves in _halves(len(self._values), num_draws, self._seed, 16)
            ]
            error, log_ratio = np.mean(worst, axis=0) / np.sqrt(2) if worst else (np.nan, np.nan)
            self._floors[num_draws] = {
                "mean_error_floor": float(error),
                "sd_ratio_floor": float(np.exp(log_ratio)),
            }
        return self._floors[num_draws]

    def _matrix(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        columns = [draws[site].reshape(len(draws[site]), -1) for site in self._sites]
        return np.concatenate(columns, axis=1, dtype=float)

    def _summarise(self, values: np.ndarray) -> np.ndarray:
        """(2, elements) centres and spreads; from quantiles where the tails are heavy."""
        with np.errstate(over="ignore", invalid="ignore"):
            summary = np.stack([values.mean(axis=0), values.std(axis=0, ddof=len(values) > 1)])
        low, median, high = np.quantile(values[:, self.heavy], [0.16, 0.5, 0.84], axis=0)
        summary[:, self.heavy] = median, (high - low) / 2
        # Draws so wide that they overflow are as far off as can be, not unmeasured.
        return np.where(np.isnan(summary), np.inf, summary)

    def _gaps(self, summary: np.ndarray, base: np.ndarray) -> np.ndarray:
        """(2, elements) errors of the centres in the reference's spreads, and log spread ratios."""
        with np.errstate(divide="ignore", invalid="ignore"):
            errors = np.abs(summary[0] - base[0]) / self._summary[1]
            return np.stack([errors, np.log(summary[1] / base[1])])


class PredictionYardstick:
    """Measures predictions on one test set against the reference's."""

    def __init__(
        self, predictive: Predictive, base: np.ndarray, keep: np.ndarray, num_draws: int, seed: int
    ) -> None:
        self._predictive, self._base, self._keep = predictive, base, keep
        self._num_draws, self._seed = num_draws, seed
        self._floors: dict[int, dict[str, float]] = {}
        self._halves: dict[int, np.ndarray] = {}

    def measure(self, other: np.ndarray, num_draws: int) -> dict[str, float]:
        columns = self._floor(min(num_draws, self._num_draws)).copy()
        for name, values in self._gaps(other, self._base).items():
            columns[name], columns[f"{name}_se"] = mean_and_error(values)
            # A reference with very few draws cannot be halved.
            columns.setdefault(f"{name}_floor", np.nan)
        return columns

    def between_chains(self, count: int) -> dict[str, float]:
        """Each distance from one of the reference's chains to the others, at its largest."""
        chains, found = np.arange(self._num_draws) * count // self._num_draws, {}
        for chain in range(min(count, _MAX_CHAINS)) if count > 1 else ():
            sides = np.flatnonzero(chains == chain), np.flatnonzero(chains != chain)
            gaps = self._gaps(self._outline(sides[0], 100 + chain), self._outline(sides[1], 99))
            for name, values in gaps.items():
                found[chain, name] = float(values.mean())
        ordered = sorted(found.items(), key=lambda item: item[1])
        return {f"{name}_between_chains": value for (_, name), value in ordered}

    def _floor(self, num_draws: int) -> dict[str, float]:
        if num_draws not in self._floors:
            found: dict[str, list[float]] = {}
            halves = _halves(self._num_draws, num_draws, self._seed, 4)
            for repeat, (first, second) in enumerate(halves):
                if repeat not in self._halves:
                    self._halves[repeat] = self._outline(second, 2 * repeat)
                gaps = self._gaps(self._outline(first, 2 * repeat + 1), self._halves[repeat])
                for name, values in gaps.items():
                    best = float(name == "agreement")
                    found.setdefault(name, []).append(best + (values.mean() - best) / np.sqrt(2))
            self._floors[num_draws] = {
                f"{name}_floor": float(np.mean(values)) for name, values in found.items()
            }
        return self._floors[num_draws]

    def _outline(self, draws: np.ndarray, number: int) -> np.ndarray:
        seed = int(derive_key(self._seed, "floor", number)[0])
        return outline(under_draws(self._predictive, draws), self._keep, NUM_SAMPLES // 2, seed)

    def _gaps(self, first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
        """Each distance per row, between two outlines."""
        gaps = np.abs(first - second)
        if self._predictive.kind == "categorical":
            return {
                "agreement": (first.argmax(axis=-1) == second.argmax(axis=-1)).mean(axis=1),
                "total_variation": gaps.sum(axis=-1).mean(axis=1) / 2,
            }
        w1 = gaps.mean(axis=-1)
        # One scale per entry, not per row: a count that is all but certain has no spread.
        spread = np.maximum(self._base.std(axis=-1).mean(axis=0), 1e-300)
        return {"predictive_w1": w1.mean(axis=1), "relative_w1": (w1 / spread).mean(axis=1)}
