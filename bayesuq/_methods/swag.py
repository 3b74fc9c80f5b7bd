"""Stochastic weight averaging, Gaussian."""

from dataclasses import dataclass, replace
from numbers import Integral, Real

import numpy as np

from bayesuq._analysis.minibatches import require_minibatches
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._methods.base import Approximation
from bayesuq._methods.held_out.trained_noise import with_held_out_noise
from bayesuq._methods.optimising.ensemble import Optimiser, trained_network, with_masks
from bayesuq._methods.optimising.objective import Loss
from bayesuq._methods.optimising.spread import network_collapse_check
from bayesuq._methods.optimising.trainer import Trainer
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._seeds import generator, split_key

_MAX_BATCH_SIZE = 128
# The iterates differ only by the noise of their batches, so a batch must be a small share.
_FEWEST_BATCHES = 8
_NUM_SNAPSHOTS = 30
_STEPS_APART = 40


@dataclass(frozen=True, kw_only=True)
class SWAG(Optimiser):
    """A Gaussian fitted to the weights that a trained network visits at a constant learning rate.

    From Maddox et al. (2019), "A simple baseline for Bayesian uncertainty in deep learning". Its
    covariance is half diagonal and half of low rank, and each draw gets BatchNorm statistics of
    its own. The steps are Adam's, not plain SGD's, so that one rate suits networks of any scale.
    The spread is set by that rate, so it is no posterior's. A trained `Network` is the start.

    Attributes:
        num_draws: How many networks to draw.
        rank: How many of the last snapshots shape the covariance.
        num_snapshots: How many sets of weights are averaged, 40 steps apart.
        rate: The constant learning rate, as a share of the peak rate of training from scratch.
        num_steps: The most steps of the training that comes first.
        batch_size: Rows in a minibatch; by default an eighth of them, up to 128.
        augment: A function of (key, batch) that changes the minibatches.
        validation_fraction: The share of its training rows on which that training is stopped early.

    Examples:
        >>> rows = {"x": train[["x"]], "y": train["y"]}
        >>> fitted = bq.fit(bq.MLP(hidden_sizes=(8,)), rows, bq.SWAG(num_draws=20))
        >>> fitted.predict({"x": [[0.0]]}).means.shape
        (20, 1)
    """

    name = "swag"

    num_draws: int = 30
    rank: int = 20
    num_snapshots: int = _NUM_SNAPSHOTS
    rate: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.rank, Integral) and min(self.rank, self.num_snapshots) >= 2):
            raise DataError("SWAG's rank and num_snapshots must be whole numbers of at least 2.")
        if not (isinstance(self.rate, Real) and 0 < float(self.rate) < np.inf):
            raise DataError(f"SWAG's rate must be a positive number; got {self.rate!r}.")

    def _prepared(self, bound: BoundModel) -> BoundModel:
        if not bound.treatment.train_stochastically:
            raise UnsupportedModelError(
                "swag is for networks, and this model has no hidden layer. Use laplace, whose "
                "Gaussian has the posterior's own spread, or pass network=True."
            )
        return super()._prepared(bound)

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound = bound_model(problem)
        require_minibatches(bound, "swag")
        train_key, trainer_key, run_key, draw_key = split_key(key, 4)
        network = trained_network(bound, train_key, self)
        usual = int(np.clip((bound.num_rows or 0) // _FEWEST_BATCHES, 1, _MAX_BATCH_SIZE))
        size = self.batch_size or usual
        trainer = Trainer(bound, trainer_key, batch_size=size, augment=self.augment)
        with bar("averaging", self.num_snapshots * _STEPS_APART) as advance:
            snapshots = trainer.wander(
                Loss(jacobian=False),
                network.positions[0, 0],
                run_key,
                rate=self.rate,
                count=self.num_snapshots,
                apart=_STEPS_APART,
                advance=advance,
            )
        random = generator(draw_key)
        draws = gaussian_draws(snapshots, self.rank, self.num_draws, random)
        # Noise in a running variance could make it negative; each draw's are measured anyway.
        draws = np.where(trainer.units > 0, draws, snapshots[-1])
        draws = np.array([trainer.settled(draw, random) for draw in draws], bound.dtype)
        checks = (*network.checks, network_collapse_check(bound, draws))
        answer = replace(network, positions=draws[None], checks=checks)
        masked = replace(with_masks(bound, draw_key, answer, 1), notes=answer.notes)
        return with_held_out_noise(bound, train_key, masked)


def gaussian_draws(
    snapshots: np.ndarray, rank: int, count: int, random: np.random.Generator
) -> np.ndarray:
    """(count, size) round the mean of (snapshots, size), with half of each of two covariances."""
    mean = snapshots.mean(axis=0)
    deviations = snapshots[-rank:] - mean
    diagonal = snapshots.std(axis=0, ddof=1) * random.standard_normal((count, len(mean)))
    low_rank = random.standard_normal((count, len(deviations))) @ deviations
    return mean + (diagonal + low_rank / np.sqrt(len(deviations) - 1)) / np.sqrt(2)
