"""Weighing a tail that chains cannot enter, such as the neck of a funnel.

Smaller steps may end the divergences only because no chain came near the neck again. So the
marginal density of a suspect coordinate is followed out past the draws, with the other coordinates
integrated by Laplace's method, which is exact in a hierarchy of normals.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy.linalg import LinAlgError, cho_solve, cholesky

from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.optimising.objective import site_at
from bayesuq._methods.sampling.temperature import tempered_log_density
from bayesuq._model.bound import BoundModel

Density = Callable[[np.ndarray], tuple[float, np.ndarray]]

_MAX_SIZE = 500
_MAX_SUSPECTS = 3
# A funnel's density rises as it narrows, so the log density is correlated with its scale.
_SUSPECT_CORRELATION = 0.35
_MAX_SD_MISSED = 0.08
# A peak further from the draws than this says nothing of where their mass is.
_MAX_SDS_TO_PEAK = 8
# From the draws' median, in their sds.
_DISTANCES = (0, 1.5, 3, 4.5, 6, 8, 11, 15, 20, 27)


def tail_checks(
    bound: BoundModel,
    temperature: float,
    positions: np.ndarray,
    log_densities: np.ndarray | None = None,
    diverged_at: Sequence[np.ndarray] = (),
) -> tuple[Check, ...]:
    """Whether mass beyond the draws would change a parameter's sd. No suspect, no check.

    Args:
        bound: The model that was sampled.
        temperature: At which it was sampled.
        positions: (chains, draws, size).
        log_densities: (chains, draws) there; otherwise a few hundred are computed.
        diverged_at: Positions where discarded runs diverged.
    """
    draws = positions.reshape(-1, bound.size)
    if len(draws) < 100 or (bound.size > _MAX_SIZE and not diverged_at):
        return ()
    stride = -(-len(draws) // 500)
    some = draws[::stride].astype(float)
    if log_densities is None:
        heights = np.array([bound.value_and_grad(position)[0] for position in some])
    else:
        heights = log_densities.ravel()[::stride]
    mean, sd = some.mean(axis=0), some.std(axis=0)
    if not (sd.all() and 0 < heights.std() < np.inf):
        return ()  # chains that stand still fail other checks
    correlations = (heights - heights.mean()) / heights.std() @ (some - mean) / sd / len(some)
    ranked = np.argsort(-np.abs(correlations))[:_MAX_SUSPECTS]
    necks = [index for index in ranked if abs(correlations[index]) > _SUSPECT_CORRELATION]
    suspects = {(index, np.sign(correlations[index])) for index in necks}
    if diverged_at:
        offsets = (np.mean(diverged_at, axis=0) - mean) / sd
        suspects.add((index := np.abs(offsets).argmax(), np.sign(offsets[index])))

    checks = []
    for index, side in sorted(suspects):
        name, missed = site_at(bound, int(index)), np.nan
        # Where the tail cannot be weighed, the divergences stand against a funnel.
        must_weigh = bool(diverged_at) and index in necks
        if bound.size <= _MAX_SIZE:
            weigh = partial(_sd_missed, _density(bound, temperature), draws, index, side)
            missed = weigh([], must_weigh)
            held = [*necks, *_scales_and_siblings(bound, name)] if must_weigh else necks
            if np.isnan(missed) and set(held) - {index}:
                missed = weigh(held, must_weigh)
        finding = (
            f"The chains never entered a narrow tail of {name!r}, which would add about "
            f"{missed:.0%} to its sd on the unconstrained scale."
            if np.isfinite(missed)
            else f"{len(diverged_at)} trajectories diverged before sampling restarted, and the "
            f"posterior narrows like a funnel along {name!r}, so its neck may be missed."
        )
        if np.isfinite(missed) or must_weigh:
            reason = (
                f"{finding} If that is a scale, give it a prior that keeps it from zero, such as "
                "LogNormal; or use nested_laplace, if the effects that it squeezes are Gaussian."
            )
            checks.append(Check.at_most("missed_tail", missed, _MAX_SD_MISSED, reason))
    return tuple(sorted(checks, key=lambda check: (check.passed, -check.value))[:1])


def _scales_and_siblings(bound: BoundModel, name: str) -> list[int]:
    """The coordinates of a site, and of the scalar sites that other latents' priors read."""
    sites, own = bound.structure.sites.values(), bound.layout[name]
    parents = {parent for site in sites if site.role == "latent" for parent in site.parents}
    blocks = (block for site, block in bound.layout.items() if site in parents)
    return [*range(own.start, own.stop), *(b.start for b in blocks if b.stop - b.start == 1)]


def _density(bound: BoundModel, temperature: float) -> Density:
    if temperature == 1:
        return bound.value_and_grad
    fixed = bound.data, np.array(temperature, bound.dtype)
    program = bound.compile(_tempered, np.zeros(bound.size, bound.dtype), *fixed)
    return lambda position: program.numpy(position.astype(bound.dtype), *fixed)


def _tempered(bound: BoundModel, position: Any, data: Any, temperature: Any) -> Any:
    return jax.value_and_grad(tempered_log_density, 1)(bound, position, data, temperature)


def _sd_missed(
    density: Density,
    draws: np.ndarray,
    index: int,
    side: float,
    held: list[int],
    persist: bool = False,
) -> float:
    """The share by which mass beyond the draws, on one side, would raise a coordinate's sd.

    Coordinates may be `held` at their medians, lest the optimiser run down another neck.
    To `persist` where the density is not concave takes many more gradients.
    """
    position, scales = np.median(draws, axis=0).astype(float), draws.std(axis=0, dtype=float)
    centre, sd = position[index], scales[index]
    free = np.setdiff1d(np.arange(len(position)), [index, *held])
    reach = np.max(side * (draws[:, index] - centre)) / sd
    marginal: list[float] = []
    for distance in _DISTANCES:
        position[index] = centre + side * sd * distance
        leash = np.inf if distance else _MAX_SDS_TO_PEAK * scales
        if np.isnan(mass := _log_mass(density, position, scales, free, leash, persist)):
            done = len(marginal)
            # Rounding ends the search far out. If the draws went further still, the tail is open.
            if done < 3 or _DISTANCES[done - 1] > reach or marginal[-1] >= marginal[-2]:
                break
            gaps = np.diff(_DISTANCES[done - 2 : done + 1])
            mass = marginal[-1] + (marginal[-1] - marginal[-2]) * gaps[1] / gaps[0]
        marginal.append(mass)
        if mass - marginal[0] + 3 * np.log(1 + distance) < -6:
            reach = min(reach, distance - 1e-9)
            break
    if not marginal or _DISTANCES[len(marginal) - 1] <= reach:
        return np.nan
    grid = np.linspace(0, _DISTANCES[len(marginal) - 1], 500)
    weights = np.exp(np.interp(grid, _DISTANCES[: len(marginal)], marginal) - max(marginal))
    # The draws on this side of their median are half of them.
    variance = (weights * grid**2)[grid > reach].sum() / weights[grid <= reach].sum() / 2
    return float(np.sqrt(1 + variance) - 1)


def _log_mass(
    density: Density,
    position: np.ndarray,
    scales: np.ndarray,
    free: np.ndarray,
    leash: Any,
    persist: bool,
) -> float:
    """Laplace's integral over the `free` coordinates, or NaN. It updates `position` and `scales`.

    The climb is given up once a coordinate has moved further than its `leash`.
    Differences of the compiled gradient cost less than compiling a Hessian would.
    """
    start, (value, gradient) = position.copy(), density(position)
    for _ in range(20):
        lengths = np.cbrt(np.finfo(gradient.dtype).eps) * scales
        steps = np.diag(lengths)[free]
        rows = np.reshape([gradient - density(position + step)[1] for step in steps], steps.shape)
        precision = rows[:, free] / lengths[free, None]
        if not np.isfinite(precision).all():
            break
        precision, is_concave = (precision + precision.T) / 2, True
        try:
            root = cholesky(precision)
        except LinAlgError:
            if not persist:
                break
            # Off a curved ridge the density is not concave, but can still be climbed.
            precision = _with_positive_curvature(precision, scales[free])
            root, is_concave = cholesky(precision), False
        move, scales[free] = np.zeros_like(position), np.diag(precision) ** -0.5
        move[free] = cho_solve((root, False), gradient[free], check_finite=False)
        rise = gradient @ move
        tries = (position + move / 2**halvings for halvings in range(20))
        position[:] = next((there for there in tries if density(there)[0] > value), position)
        if (np.abs(position - start) > leash).any():
            break
        value, gradient = density(position)
        left = gradient[free] @ cho_solve((root, False), gradient[free], check_finite=False)
        # The curvature is the peak's if it was taken there, or if one step showed it constant.
        if is_concave and (rise < 0.02 or left < 1e-6 * rise):
            return value - np.log(np.diag(root)).sum()
    return np.nan


def _with_positive_curvature(precision: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The matrix with the sizes of its eigenvalues, so that Newton's step leads uphill."""
    values, vectors = np.linalg.eigh(precision * np.outer(scales, scales))
    sizes, vectors = np.abs(values), vectors / scales[:, None]
    return vectors * np.maximum(sizes, 1e-6 + 1e-12 * sizes.max()) @ vectors.T
