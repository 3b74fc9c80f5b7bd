"""The maximum a posteriori estimate."""

from dataclasses import dataclass

import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import InferenceError
from bayesuq._methods.base import Approximation
from bayesuq._methods.held_out.trained_noise import with_held_out_noise
from bayesuq._methods.optimising.ensemble import (
    Optimiser,
    Recipe,
    full_data_notes,
    train_members,
    with_masks,
)
from bayesuq._methods.optimising.modes import search
from bayesuq._methods.optimising.newton import Status
from bayesuq._methods.optimising.objective import Loss
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._model.bound import BoundModel


@dataclass(frozen=True, kw_only=True)
class MAP(Optimiser):
    """The mode of the posterior of the constrained values, as a single draw.

    No Jacobian is included, so a Gamma(3, 1) alone gives 2. See Murphy (2022), "Probabilistic
    Machine Learning: An Introduction".

    Attributes:
        num_steps: The most steps of the optimiser; by default chosen from the model's size.
        batch_size: Rows in a network's minibatch; by default all of up to 512, or else 128 to 256.
        augment: A function of (key, batch) that changes a network's minibatches.
        validation_fraction: The share of its training rows on which a network is stopped early.

    Examples:
        >>> bq.fit(model, train, bq.MAP()).draws["slope"].round()
        array([2.])
    """

    name = "map"

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        return point_estimate(bound_model(problem), key, Loss(jacobian=False), self)


def point_estimate(
    bound: BoundModel, key: np.ndarray, loss: Loss, settings: Optimiser
) -> Approximation:
    """The minimum of `loss`, as one draw."""
    if bound.treatment.train_stochastically:
        network = train_members(bound, key, Recipe(loss, 1), settings)
        return with_held_out_noise(bound, key, with_masks(bound, key, network))
    notes = full_data_notes(settings)
    mode = search(bound, key, loss, settings.num_steps)
    if mode.status == Status.UNDEFINED:
        raise InferenceError(mode.reason)
    check = Check.at_least("converged", mode.converged, 1, mode.reason)
    return Approximation(mode.position[None, None], checks=(check,), notes=notes)
