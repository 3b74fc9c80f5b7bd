"""Monte Carlo dropout."""

from dataclasses import dataclass, replace

import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._methods.base import Approximation
from bayesuq._methods.held_out.trained_noise import with_held_out_noise
from bayesuq._methods.optimising.ensemble import Optimiser, trained_network, with_masks
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._model.bound import BoundModel, as_written, layer_names
from bayesuq._model.unsampled import KEY_TAG
from bayesuq._rewriting.training import for_training
from bayesuq._seeds import split_key


@dataclass(frozen=True, kw_only=True)
class MCDropout(Optimiser):
    """One network, trained with dropout, that keeps dropping units as it predicts.

    From Gal and Ghahramani (2016), "Dropout as a Bayesian approximation". The draws share their
    weights and differ in the site `dropout_seed`. BatchNorm predicts with its running statistics.
    A trained `Network` is used as it is. The spread is set by the dropout rate, not by the data.

    Attributes:
        num_draws: How many dropout masks a prediction averages.
        num_steps: The most steps of the optimiser; by default chosen from the model's size.
        batch_size: Rows in a minibatch; by default all of up to 512, or else 128 to 256.
        augment: A function of (key, batch) that changes the minibatches.
        validation_fraction: The share of its training rows on which the network is stopped early.

    Examples:
        >>> from flax import linen as nn
        >>> import jax
        >>> layers = [nn.Dense(32), nn.relu, nn.Dropout(0.1, deterministic=False), nn.Dense(1)]
        >>> module = nn.Sequential(layers)
        >>> variables = module.init(jax.random.key(0), np.ones((1, 1)))
        >>> network = bq.Network(module, variables, likelihood="normal", trained=False)
        >>> method = bq.MCDropout(num_steps=300)
        >>> fitted = bq.fit(network, {"x": train[["x"]], "y": train["y"]}, method)
        >>> fitted.predict({"x": [[0.0]]}).means.shape
        (30, 1)
    """

    name = "mc_dropout"

    num_draws: int = 30

    def _prepared(self, bound: BoundModel) -> BoundModel:
        idle = layer_names(bound, "dropout", training_only=False)
        is_on = layer_names(bound, "dropout") or KEY_TAG in bound.structure.unsampled
        carrying = for_training(bound, "dropout") if is_on else bound
        if KEY_TAG not in carrying.source.carried:
            raise UnsupportedModelError(
                f"mc_dropout needs dropout, but the model has {idle} switched off. Switch it on, "
                "as for training."
                if idle
                else "mc_dropout needs a network with dropout, and this model has none. Add a "
                "dropout layer (outside bq.Network, with numpyro.prng_key() as its key), or "
                "use swag."
            )
        return carrying

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound, (train_key, mask_key) = bound_model(problem), split_key(key, 2)
        if bound.treatment.is_trained:
            # Here the weights are data, so they are checked in the model that has them as sites.
            checks = trained_network(bound.derived(as_written), train_key, self).checks
            network = Approximation(np.zeros((1, 1, bound.size), bound.dtype), checks=checks)
        else:
            network = trained_network(bound, train_key, self)
        masked = replace(with_masks(bound, mask_key, network, self.num_draws), notes=network.notes)
        return with_held_out_noise(bound, train_key, masked)
