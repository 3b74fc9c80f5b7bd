"""Multi-path Pathfinder."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from bayesuq._analysis.starts import initial_positions
from bayesuq._diagnostics.importance import (
    effective_size,
    importance_checks,
    resample,
    smoothed_log_weights,
)
from bayesuq._errors import InferenceError
from bayesuq._methods.approximating import RewritingApproximation
from bayesuq._methods.base import Approximation
from bayesuq._methods.variational.densities import Batching, Densities
from bayesuq._methods.variational.gaussian_family import importance_plan
from bayesuq._methods.variational.paths import PathGaussian, best_on_path, refine
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._seeds import generator, split_key

_PILOT_DRAWS = 128
_FEWEST_TO_RESAMPLE = 25


@dataclass(frozen=True, kw_only=True)
class Pathfinder(RewritingApproximation):
    """Gaussians along several L-BFGS paths, the best of each pooled by importance resampling.

    From Zhang, Carpenter, Gelman and Vehtari (2022), "Pathfinder: parallel quasi-Newton variational
    inference". A path that is short, or starts at the mode, says little about curvature, so each
    Gaussian is then refined by the gradients at its own draws for as long as its ELBO improves.

    Attributes:
        num_draws: Draws to keep.
        num_paths: Paths, each from its own start.
        num_steps: The most L-BFGS steps on a path.
        reparameterize: Whether a hierarchy may be re-centred first.
        marginalize: Whether Gaussian effects may be integrated out, and rows compressed. With both
            off, it is the textbook method.

    Examples:
        >>> bq.fit(model, train, bq.Pathfinder(num_paths=4)).diagnostics.verdict
        'ok'
    """

    name = "pathfinder"
    num_draws: int = 1000
    num_paths: int = 8
    num_steps: int = 1000

    def _approximate(self, bound: BoundModel, key: np.ndarray) -> Approximation:
        start_key, draw_key = split_key(key, 2)
        random, dtype = generator(draw_key), bound.dtype
        # Curvature comes from differences of gradients, which float32 would round away.
        bound = bound.astype("float64")
        densities = Densities(bound, Batching())
        components = []
        with bar("paths", self.num_paths) as advance:
            for start in initial_positions(bound, start_key, self.num_paths):
                best = best_on_path(bound, densities, start, random, self.num_steps)
                if best is not None:
                    components.append(refine(best, densities, random))
                advance(1)
        if not components:
            raise InferenceError(
                "The ELBO is NaN or infinite all along every path. Give each latent a prior whose "
                "support keeps the model defined, or use nuts."
            )

        checked, notes = importance_plan(bound, Batching(), self.num_draws)
        shares = np.full(len(components), 1 / len(components))
        if not checked:
            positions, _ = _draw(components, shares, self.num_draws, random)
            return Approximation(positions.astype(dtype)[None], notes=notes)

        def weigh(shares: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
            positions, owners = _draw(components, shares, count, random)
            each = np.array([component.log_density(positions) for component in components])
            log_q = logsumexp(each, axis=0, b=shares[:, None])
            return positions, owners, densities(positions)[0], log_q

        # A pilot finds the mass that each path stands for, so that stray paths waste no draws.
        _, owners, log_p, log_q = weigh(shares, _PILOT_DRAWS * len(components))
        shares = np.bincount(owners, softmax(_defined(log_p - log_q)), len(components))
        positions, _, log_p, log_q = weigh(shares, max(checked, 4 * self.num_draws))
        checks = importance_checks(positions, log_p, log_q)
        log_weights = _defined(log_p - log_q)
        if len(log_weights) >= 100 and effective_size(log_weights) >= _FEWEST_TO_RESAMPLE:
            chosen = resample(softmax(smoothed_log_weights(log_weights)), self.num_draws, random)
            positions = positions[chosen]
            # Resampling has made that shift. A change of spread still hints at unseen tails.
            checks = tuple(check for check in checks if check.name != "importance_mean_shift")
        else:
            notes = ("The draws are not resampled: a handful would have taken all the weight.",)
        return Approximation(
            positions[None, : self.num_draws].astype(dtype),
            checks=checks,
            notes=notes,
            abandoned=np.array([component.mean for component in components]),
        )


def _draw(
    components: list[PathGaussian], shares: np.ndarray, count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draws (count, size) from the mixture, and the component (count,) of each."""
    owners = random.choice(len(components), count, p=shares)
    positions = random.standard_normal((count, len(components[0].mean)))
    for index, component in enumerate(components):
        positions[owners == index] = component.mean + component.spread(positions[owners == index])
    return positions, owners


def _defined(log_weights: np.ndarray) -> np.ndarray:
    """Give no weight to draws with no density. The checks report them."""
    if not np.isfinite(log_weights).any():
        raise InferenceError("The model has no density at any of Pathfinder's draws. Use nuts.")
    return np.where(np.isfinite(log_weights), log_weights, -np.inf)
