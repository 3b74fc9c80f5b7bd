"""Fit a Gaussian by maximising the ELBO on fixed draws, which makes it a deterministic problem.

The idea is from Giordano, Ingram and Broderick (2024), and that of growing the sample until the
answer stops moving from Burroni, Domke and Sheldon (2024). Here the draws come in antithetic pairs
and are whitened, so that a Gaussian posterior is fitted exactly by the smallest sample, and L-BFGS
is restarted in coordinates whitened by the expected curvature, so that scale and correlation do
not slow it. With minibatches each pair is tied to one batch, and the batches cover the rows evenly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from bayesuq._analysis.starts import initial_positions
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import InferenceError
from bayesuq._methods.optimising.quasi_newton import Iterate, descend, evaluate
from bayesuq._methods.variational.densities import Batching, Densities
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._seeds import generator, split_key

#: The most parameters for which the curvature is a dense matrix.
MAX_DENSE = 500
#: The most numbers in a sample of draws.
MAX_SAMPLE = 2**24
_STARTS = 4
_FIRST_PAIRS = 16
_MAX_GROWTHS = 4
_DEFAULT_STEPS = 2000
_ROUND_STEPS = 25
# Distances are in posterior standard deviations.
_GRADIENT_TOLERANCE = 2e-3
_SETTLED = 0.04
_CONVERGED = 0.1
_RIVAL_NATS = 4.0
_RIVAL_DISTANCE = 2.0


class Gaussian(NamedTuple):
    """A mean (size,) and a scale: standard deviations (size,) or a Cholesky factor (size, size)."""

    mean: np.ndarray
    scale: np.ndarray

    def draw(self, noise: np.ndarray) -> np.ndarray:
        """Transform standard normal `noise` (count, size)."""
        return self.mean + _push(self.scale, noise)


class GaussianFit(NamedTuple):
    """The best Gaussian, and the means (starts, size) at which all the starts ended."""

    gaussian: Gaussian
    checks: tuple[Check, ...]
    info: dict[str, float]
    ends: np.ndarray | None = None


@dataclass(frozen=True)
class _Sample:
    """Half of each antithetic pair (pairs, size), with the pair's rows and augmentation key."""

    noise: np.ndarray
    indices: np.ndarray
    keys: np.ndarray


@dataclass(frozen=True)
class _Solution:
    gaussian: Gaussian
    loss: float
    gradient: float  # The largest entry, in whitened coordinates.
    spread: np.ndarray  # (size,) the posterior's standard deviations, as the curvature has them.
    steps: int


def fit_on_fixed_draws(
    bound: BoundModel, key: np.ndarray, batching: Batching, *, dense: bool, num_steps: int | None
) -> GaussianFit:
    """The best Gaussian, diagonal or `dense`, with checks on its convergence and figures on it."""
    start_key, noise_key = split_key(key, 2)
    bound = bound.astype("float64")  # Line searches compare losses that differ by little.
    budget = num_steps or _DEFAULT_STEPS
    with bar("optimising") as advance:
        fitter = _Fitter(bound, batching, generator(noise_key), advance)
        sample = fitter.sample(_FIRST_PAIRS)
        rivals = [
            fitter.solve(Gaussian(start, np.full(bound.size, 0.01)), sample, budget // 2)
            for start in np.asarray(initial_positions(bound, start_key, _STARTS), float)
        ]
        best = min(rivals, key=lambda rival: rival.loss)
        agreement = _agreement_check(best, rivals)
        steps = best.steps
        if dense:
            sample = fitter.sample(max(_FIRST_PAIRS, 2 * bound.size))
            start = Gaussian(best.gaussian.mean, np.diag(best.gaussian.scale))
            best = fitter.solve(start, sample, budget - steps)
            steps += best.steps

        met_nan = False
        for _ in range(_MAX_GROWTHS):
            sample = fitter.sample(4 * len(sample.noise))
            fresh = fitter.loss(best.gaussian, sample)
            met_nan |= bool(np.isnan(fresh))
            best = fitter.solve(best.gaussian, sample, budget - steps)
            steps += best.steps
            # Near an optimum, half the squared distance moved is the loss gained.
            parameters = bound.size * (bound.size + 3) / 2 if dense else 2 * bound.size
            moved = np.sqrt(2 * abs(fresh - best.loss) / parameters)
            if moved <= _SETTLED or steps >= budget or 4 * sample.noise.size > MAX_SAMPLE:
                break
    distance = max(moved, best.gradient)
    # An overflow on the way is harmless, but an optimum held back by NaN is none.
    if met_nan and not distance <= _CONVERGED:
        raise _undefined()
    remedy = "Raise num_steps" if steps >= budget else "Check that the posterior is proper"
    converged = Check.at_most(
        "converged",
        distance,
        _CONVERGED,
        f"The ELBO's optimum was not reached in {steps} steps: the fit was still moving by "
        f"{distance:.2g} standard deviations (at most {_CONVERGED}). {remedy}, or use nuts.",
    )
    info, ends = {"elbo": -best.loss, "num_steps": steps}, [each.gaussian.mean for each in rivals]
    return GaussianFit(best.gaussian, (converged, agreement), info, np.array(ends))


class _Fitter:
    def __init__(
        self,
        bound: BoundModel,
        batching: Batching,
        random: np.random.Generator,
        advance: Callable[[int], object],
    ) -> None:
        self._densities = Densities(bound, batching)
        self._size, self._rows, self._batch = bound.size, bound.num_rows or 0, batching.size
        self._random, self._advance = random, advance
        is_small = self._size <= MAX_DENSE
        self._probes = self.sample(max(self._size, _FIRST_PAIRS) if is_small else _FIRST_PAIRS)

    def sample(self, pairs: int) -> _Sample:
        """At least `pairs` pairs, whose second moments are exact as far as their number allows."""
        indices = np.zeros((pairs, 0), np.int32)
        if self._batch is not None:
            epochs = -(-pairs * self._batch // self._rows)
            pairs = -(-epochs * self._rows // self._batch)
            order = [self._random.permutation(self._rows) for _ in range(epochs)]
            indices = np.resize(np.concatenate(order).astype(np.int32), (pairs, self._batch))
        noise = self._random.standard_normal((pairs, self._size))
        if self._size <= min(pairs, MAX_DENSE):
            left, _, right = np.linalg.svd(noise, full_matrices=False)
            noise = left @ right
        noise /= np.sqrt(np.mean(noise**2, axis=0))
        return _Sample(noise, indices, self._random.integers(2**32, size=(pairs, 2), dtype="u4"))

    def loss(self, gaussian: Gaussian, sample: _Sample) -> float:
        """The negative ELBO."""
        return self._estimate(gaussian, sample)[0]

    def solve(self, gaussian: Gaussian, sample: _Sample, budget: int) -> _Solution:
        """Minimise the loss on `sample` by rounds of L-BFGS, each with fresh curvature."""
        steps, gain = 0, np.inf
        while True:
            gaussian, frame = self._prepare(gaussian, sample)
            chart = _Chart(gaussian, frame)

            def objective(point: np.ndarray, chart: _Chart = chart) -> tuple[float, np.ndarray]:
                loss, slope, differences = self._estimate(chart.gaussian(point), sample)
                return loss, chart.gradient(point, slope, differences, sample.noise)

            first = last = evaluate(objective, np.zeros(chart.size))
            if gain > 1e-3 and _largest(first) > _GRADIENT_TOLERANCE:
                # Without dense curvature a restart only throws L-BFGS's own memory away.
                length = _ROUND_STEPS * (1 if frame.ndim == 2 else 4)
                for last in islice(descend(objective, first), max(0, min(length, budget - steps))):
                    steps += 1
                    self._advance(1)
                    if _largest(last) <= _GRADIENT_TOLERANCE / 2:
                        break
            if last is first:
                spread = frame if frame.ndim == 1 else np.linalg.norm(frame, axis=1)
                return _Solution(gaussian, first.loss, _largest(first), spread, steps)
            gaussian, gain = chart.gaussian(last.point), first.loss - last.loss

    def _estimate(
        self, gaussian: Gaussian, sample: _Sample
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, its gradient in the mean, and half of each pair's difference in gradient."""
        with np.errstate(all="ignore"):
            values, gradients = self._densities(
                gaussian.draw(np.concatenate([sample.noise, -sample.noise])),
                np.tile(sample.indices, (2, 1)),
                np.tile(sample.keys, (2, 1)),
            )
            diagonal = gaussian.scale if gaussian.scale.ndim == 1 else np.diag(gaussian.scale)
            entropy = np.log(diagonal).sum() + self._size * (1 + np.log(2 * np.pi)) / 2
            loss = -values.mean() - entropy
            if np.isfinite(loss) and not np.isfinite(gradients).all():
                loss = np.nan
            ahead, behind = np.split(gradients, 2)
            return float(loss), -gradients.mean(axis=0), (behind - ahead) / 2

    def _prepare(self, gaussian: Gaussian, sample: _Sample) -> tuple[Gaussian, np.ndarray]:
        """A start with a finite loss, and a square root of the inverse expected curvature."""
        mean = gaussian.mean
        scale, loss, _ = self._narrowed(gaussian, sample)
        probed, _, differences = self._narrowed(Gaussian(mean, scale), self._probes)
        differences, noise = _pull(probed, differences), self._probes.noise
        # Stein's lemma: gradients regressed on the noise give the expected Hessian.
        if self._size > MAX_DENSE:
            frame = probed / np.sqrt(np.abs(np.mean(differences * noise, axis=0)).clip(min=1))
            return Gaussian(mean, scale), frame
        curvature = differences.T @ noise / len(noise)
        # Noise multiplies the Hessian from the right, which spoils the small eigenvalues of the
        # symmetrised estimate but not its left singular vectors and values.
        vectors, values, _ = np.linalg.svd(curvature)
        frame = _push(probed, (vectors / np.sqrt(values.clip(min=1e-10))).T).T
        # The scale that would be best were the curvature constant saves many steps when it helps.
        if scale.ndim == 1:
            proposal = probed / np.sqrt(np.abs(np.diag(curvature)).clip(min=1e-4))
        else:
            factor = np.linalg.qr(frame.T, mode="r").T
            proposal = factor * np.sign(np.diag(factor))
        if self.loss(Gaussian(mean, proposal), sample) < loss:
            scale = proposal
        return Gaussian(mean, scale), frame

    def _narrowed(
        self, gaussian: Gaussian, sample: _Sample
    ) -> tuple[np.ndarray, float, np.ndarray]:
        """The scale, shrunk until the loss is finite, with the loss and the differences."""
        for halvings in range(40):
            scale = gaussian.scale / 2**halvings
            loss, _, differences = self._estimate(Gaussian(gaussian.mean, scale), sample)
            if np.isfinite(loss):
                return scale, loss, differences
        raise _undefined()


class _Chart:
    """Coordinates around a Gaussian in which the loss has a Hessian near the identity."""

    def __init__(self, origin: Gaussian, frame: np.ndarray) -> None:
        self._origin, self._frame = origin, frame
        self._count = len(origin.mean)
        self._below = np.tril_indices(self._count if origin.scale.ndim == 2 else 0, -1)
        self.size = 2 * self._count + len(self._below[0])

    def gaussian(self, point: np.ndarray) -> Gaussian:
        shift, stretch, shear = np.split(point, [self._count, 2 * self._count])
        mean, scale = self._origin
        factor = np.exp(stretch / np.sqrt(2))
        if scale.ndim == 1:
            return Gaussian(mean + _push(self._frame, shift), scale * factor)
        factor = np.diag(factor)
        factor[self._below] = shear
        return Gaussian(mean + _push(self._frame, shift), scale @ factor)

    def gradient(
        self, point: np.ndarray, slope: np.ndarray, differences: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        whitened = _pull(self._origin.scale, differences)
        factor = np.exp(point[self._count : 2 * self._count] / np.sqrt(2))
        stretch = (np.mean(whitened * noise, axis=0) * factor - 1) / np.sqrt(2)
        parts = [_pull(self._frame, slope), stretch]
        if self._origin.scale.ndim == 2:
            parts.append((whitened.T @ noise)[self._below] / len(noise))
        return np.concatenate(parts)


def _push(scale: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Apply a diagonal or dense matrix to `vectors` (..., size)."""
    return vectors * scale if scale.ndim == 1 else vectors @ scale.T


def _pull(scale: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Apply its transpose."""
    return _push(scale.T, gradients)


def _largest(iterate: Iterate) -> float:
    return float(np.abs(iterate.gradient).max())


def _agreement_check(best: _Solution, rivals: list[_Solution]) -> Check:
    """Importance weights cannot see a second mode, but starts that ended there can."""
    distance = max(
        np.max(np.abs(rival.gaussian.mean - best.gaussian.mean) / best.spread)
        for rival in rivals
        if rival.loss <= best.loss + _RIVAL_NATS and (rival is best or rival.gradient <= _CONVERGED)
    )
    return Check.at_most(
        "starts_agree",
        distance,
        _RIVAL_DISTANCE,
        f"Different starts led to about equally good fits {distance:.3g} standard deviations "
        "apart, so the posterior has several modes and this fit covers one. Identify the model "
        "(order its components, fix a sign), or use pathfinder or laplace_mixture.",
    )


def _undefined() -> InferenceError:
    return InferenceError(
        "The ELBO is NaN: the model's density or its gradient is undefined at draws near the fit. "
        "Give each latent a prior whose support keeps the model defined (a positive prior for "
        "anything under a log or used as a scale)."
    )
