"""Whether Markov chains have mixed: rank-normalised R-hat and ESS (Vehtari et al. 2021)."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from bayesuq._diagnostics.verdict import Check

_MAX_R_HAT = 1.01
_MIN_ESS = 400
_MIN_DRAWS = 8
# ArviZ takes milliseconds a quantity, so past this many only the likely worst are examined.
_MAX_EXAMINED = 300
_FALSE_ALARM_RATE = 0.002
_BATCHES_IN_CHAIN = 8


def mixing_checks(draws: Mapping[str, np.ndarray], *, on_predictions: bool) -> tuple[Check, ...]:
    """The worst R-hat, bulk ESS and tail ESS over every element of `draws`.

    Args:
        draws: Arrays of shape (chains, draws, ...) by name.
        on_predictions: Whether they describe predictions instead of parameters.
    """
    from arviz_stats.base import array_stats

    num_chains, num_draws = next(iter(draws.values())).shape[:2]
    if num_draws < _MIN_DRAWS:
        reason = f"{num_draws} draws a chain are too few to judge mixing. Raise num_draws."
        return (Check.at_least("ess_bulk", np.nan, _MIN_ESS, reason),)
    labels, series, count = _suspects(draws)
    if not labels:
        reason = "No chain ever moved. Check that the model's density is finite and smooth."
        return (Check.at_most("r_hat", np.nan, _MAX_R_HAT, reason),)
    if on_predictions:
        labels = [f"the predictions ({label})" for label in labels]

    # One chain can only be compared with itself.
    parts = series if num_chains > 1 else np.stack(np.split(series[:, 0, num_draws % 2 :], 2, 1), 1)
    with np.errstate(all="ignore"):
        r_hat = array_stats.rhat(parts)
        bulk = array_stats.ess(series, method="bulk")
        tail = array_stats.ess(series, method="tail", prob=(0.05, 0.95))
    r_hat[~np.isfinite(series).all(axis=(1, 2))] = np.nan

    bounds = _r_hat_bounds(np.minimum(bulk, tail), 2 * parts.shape[1], count)
    worst = np.argmax(r_hat - bounds)  # NaN counts as the largest, and as the smallest below
    checks = [
        Check.at_most(
            "r_hat",
            r_hat[worst],
            bounds[worst],
            f"R-hat of {labels[worst]} is {r_hat[worst]:.4f}, above {bounds[worst]:.4f}: the "
            "chains disagree. Run them for longer; if it stays high the posterior has several "
            "modes or needs reparameterising.",
        )
    ]
    for part, values in ("bulk", bulk), ("tail", tail):
        worst = np.argmin(values)
        reason = (
            f"The {part} effective sample size of {labels[worst]} is {values[worst]:.0f}, below "
            f"{_MIN_ESS}, so its estimates are noisy. Raise num_draws."
        )
        checks.append(Check.at_least(f"ess_{part}", values[worst], _MIN_ESS, reason))
    # A lone chain looks just as well mixed when it is trapped in one of several modes.
    return tuple(replace(check, certifies=num_chains > 1) for check in checks)


def cannot_certify(positions: np.ndarray) -> bool:
    """Whether (chains, draws, size) chains are sure to earn no `"ok"` from `mixing_checks`.

    They are if there is one, or if three quarters of one lie to one side of a coordinate's median.
    """
    some = positions[..., :: -(-positions.shape[2] // _MAX_EXAMINED)]
    shares = np.mean(some > np.median(some, axis=(0, 1)), axis=1)
    return len(positions) == 1 or bool(np.abs(shares - 0.5).max() >= 0.25)


def sd_errors(positions: np.ndarray) -> np.ndarray:
    """The relative Monte Carlo error of each sd of (chains, draws, size), from batch means."""
    length = positions.shape[1] // _BATCHES_IN_CHAIN
    squares = (positions - positions.mean(axis=(0, 1)))[:, : length * _BATCHES_IN_CHAIN] ** 2
    variances = squares.reshape(-1, length, positions.shape[2]).mean(axis=1, dtype=float)
    return variances.std(axis=0, ddof=1) / variances.mean(axis=0) / (2 * np.sqrt(len(variances)))


def _r_hat_bounds(ess: np.ndarray, num_halves: int, count: int) -> np.ndarray:
    """1.01, or what the largest of `count` R-hats reaches by chance, if that is more.

    In mixed chains, (R-hat ** 2 - 1) * ESS is at most about chi-squared. The ESS is floored at
    its own bound, so that chains cannot excuse their disagreement by mixing badly.
    """
    degrees = num_halves - 1
    by_chance = chdtri(degrees, _FALSE_ALARM_RATE / count) * num_halves / degrees - num_halves
    return np.maximum(np.sqrt(1 + by_chance / np.fmax(ess, _MIN_ESS)), _MAX_R_HAT)


def _suspects(draws: Mapping[str, np.ndarray]) -> tuple[list[str], np.ndarray, int]:
    """Labels and (elements, chains, draws) values to examine, and how many elements vary."""
    columns = {
        name: values.reshape(*values.shape[:2], -1) for name, values in draws.items() if values.size
    }
    elements = [
        (name, int(index))
        for name, values in columns.items()
        for index in np.flatnonzero(~_is_constant(values))
    ]
    count = len(elements)
    if count > _MAX_EXAMINED:
        slowness = {name: _slowness(values) for name, values in columns.items()}
        elements.sort(key=lambda element: -slowness[element[0]][element[1]])
        del elements[_MAX_EXAMINED:]
    labels = [_label(name, index, draws[name].shape[2:]) for name, index in elements]
    return labels, np.array([columns[name][..., index] for name, index in elements], float), count


def _is_constant(values: np.ndarray) -> np.ndarray:
    """Which elements are fixed by the model up to rounding, as a correlation's diagonal is."""
    low, high = (extreme(values, axis=(0, 1)).astype(float) for extreme in (np.min, np.max))
    rounding = 8 * np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0
    with np.errstate(invalid="ignore"):
        return (low == high) | (high - low < rounding * np.abs(high))


def _slowness(values: np.ndarray) -> np.ndarray:
    """How much of each element's level or spread varies between stretches of the chains."""
    num_chains, num_draws, size = values.shape
    length = num_draws // 8
    result = []
    # Blocks this narrow stay in the processor's cache.
    for start in range(0, size, 32):
        block = values[:, : 8 * length, start : start + 32].reshape(8 * num_chains, length, -1)
        with np.errstate(all="ignore"):
            # Squashing stands in for ranks, which cost a sort: outliers must not hide a fault.
            level = block - np.median(block[:, :: max(length // 8, 1)].astype(float), axis=(0, 1))
            distance = np.abs(level)
            distance += np.median(distance.mean(axis=1), axis=0)
            level /= distance
            square = np.einsum("ijk,ijk->k", level, level) / (len(level) * length)
            means = level.mean(axis=1), np.abs(level, out=distance).mean(axis=1)
            shares = [mean.var(axis=0) / (square - mean.mean(axis=0) ** 2) for mean in means]
        result.append(np.nan_to_num(np.fmax(*np.abs(shares)), nan=np.inf))
    return np.concatenate(result)


def _label(name: str, index: int, shape: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, np.unravel_index(index, shape)))}]" if shape else name
