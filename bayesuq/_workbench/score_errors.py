"""Whether a row's score, the log of a likelihood averaged over draws, rests on enough of them."""

from typing import Any

import numpy as np
from scipy.special import softmax

from bayesuq._checking.loo import FEWEST_DRAWS
from bayesuq._posterior.draws import Draws
from bayesuq._predictive.predictive import Predictive, mixture_of
from bayesuq._predictive.regions import read_outcomes

# In nats; it is what 25 effective draws out of many give.
MAX_ERROR = 0.2


def rests_on_enough_draws(predictive: Predictive, y: np.ndarray, draws: Draws) -> np.ndarray:
    """(rows,) for a predictive made of `draws`, or of whole copies of them one after another."""
    mixture, count = mixture_of(predictive), len(draws.positions)
    outcomes = read_outcomes(y, mixture.shape)
    # A mode, or an ensemble's few members, are the prediction itself and not a sample from it.
    is_sample = draws.markov or draws.log_q is not None or count >= FEWEST_DRAWS
    has_fresh_latents = mixture.components.count > count
    if not (is_sample or has_fresh_latents):
        return np.ones(len(y), bool)

    def error(chunk: Any, rows: slice) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            shares = softmax(chunk.component_log_probs(outcomes[rows]), axis=0)
        if is_sample:  # Components that share a draw are one term, however many they are.
            shares = shares.reshape(mixture.num_draws // count, count, -1, shares.shape[1])
            shares = shares.sum(axis=(0, 2))
        return np.linalg.norm(shares - 1 / len(shares), axis=0)

    return mixture.collect(error) <= MAX_ERROR
