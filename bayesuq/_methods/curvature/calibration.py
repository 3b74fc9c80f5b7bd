"""The Gaussian round a network, with the noise and the spread that held-out rows call for."""

from collections.abc import Iterator

import numpy as np

from bayesuq._methods.curvature.evidence import tune_and_expand
from bayesuq._methods.curvature.plan import LaplacePlan, LocalGaussian
from bayesuq._methods.curvature.training import TrainedNetwork, train_network
from bayesuq._methods.held_out.adjustments import HeldOutLoss
from bayesuq._methods.held_out.folds import Fold
from bayesuq._methods.held_out.noise import Noise
from bayesuq._methods.held_out.replicas import replica_folds
from bayesuq._seeds import generator, split_key

_MAX_MOVES = 128
_REMEDY = "Pass rows that it has not seen, as bq.Laplace(validation=rows)."


def train_and_expand(plan: LaplacePlan, key: np.ndarray) -> LocalGaussian:
    """Train a network, and put a Gaussian round it."""
    train_key, own_key = split_key(key, 2)
    network = train_network(plan, train_key)
    if network.folds or plan.tuning.spread or plan.noise_at(network.position).any():
        return _calibrated(plan, network, own_key)
    return plan.gaussian_at(
        network.position, own_key, *network.checks, tightening=network.tightening
    )


def expand_given(plan: LaplacePlan, position: np.ndarray, key: np.ndarray) -> LocalGaussian:
    """The Gaussian round weights that were trained elsewhere."""
    noise = plan.noise_at(position)
    if not (plan.tuning.spread or noise.any()):
        return tune_and_expand(plan, position, key, optimise=False)
    if (plan.tuned & ~noise).any():
        position = tune_and_expand(plan, position, key, optimise=False).position
    return _calibrated(plan, TrainedNetwork(position, np.zeros(len(position)), ()), key)


def _calibrated(plan: LaplacePlan, network: TrainedNetwork, key: np.ndarray) -> LocalGaussian:
    replica_key, curvature_key, move_key = split_key(key, 3)
    bound, position = plan.bound, network.position
    noise, is_given = plan.noise_at(position), not network.folds
    tightening = np.where(np.isin(np.arange(bound.size), plan.free), network.tightening, 0)
    if network.folds:
        folds = list(network.folds)
    elif plan.tuning.validation:
        folds = [Fold(bound, position, plan.tuning.validation)]
    else:
        folds = replica_folds(bound, position, plan.scales.all, replica_key, _REMEDY)
    if noise.any():
        # The curvature depends on the noise, so that is first set to the whole held-out error.
        change, own = HeldOutLoss(folds, True).without_spread()[0], Noise(bound, position)
        wanted = noise, change.levels, change.variation
        position = own.moved(*wanted)
        folds = [f._replace(position=Noise(f.bound, f.position).moved(*wanted)) for f in folds]

    def expand(own: LaplacePlan, at: np.ndarray, tightening: np.ndarray) -> LocalGaussian:
        if is_given:
            return tune_and_expand(own, at, curvature_key, optimise=False, tightening=tightening)
        return own.gaussian_at(at, curvature_key, tightening=tightening)

    local = expand(plan.with_scales_fixed(bound), position, tightening)

    def moves() -> Iterator[np.ndarray]:
        random = generator(move_key)
        for fold in folds:
            own = local
            if not plan.tuning.validation:
                own = expand(plan.with_scales_fixed(fold.bound), fold.position, local.tightening)
            yield _moves(plan, own, random)

    held_out = HeldOutLoss(folds, bool(noise.any()), moves())
    change = held_out.with_spread(is_free=plan.tuning.spread)
    if noise.any():
        own = Noise(bound, position)
        position = own.moved(noise, own.levels + change.log_noise, 1.0)
    if plan.tuning.spread:
        local = local._replace(
            position=position, spread=np.exp(change.log_spread + change.log_noise)
        )
    elif noise.any():
        local = plan.gaussian_at(position, curvature_key, tightening=local.tightening)
    note = _note(plan, len(folds), local.spread, has_noise=bool(noise.any()))
    return local._replace(checks=(*network.checks, *local.checks), notes=(note,))


def _note(plan: LaplacePlan, num_folds: int, spread: float, *, has_noise: bool) -> str:
    rows = f"Rows held out from {num_folds} retrained networks"
    rows = "The validation rows" if plan.tuning.validation else rows
    if not plan.tuning.spread:
        return f"{rows} set the noise."
    return (
        f"{rows} set {'the noise and ' * has_noise}the Gaussian's width: its standard deviations "
        f"are multiplied by {spread:.2g}. tune_prior=False keeps the prior and the width."
    )


def _moves(plan: LaplacePlan, local: LocalGaussian, random: np.random.Generator) -> np.ndarray:
    """(draws, size). Taken both ways they are no more than the fit keeps, and fit in memory."""
    bound = plan.bound
    count = int(np.clip(plan.num_draws // 2, 16, _MAX_MOVES))
    moves = np.zeros((count, bound.size), bound.dtype)
    moves[:, plan.free] = local.gaussian.unwhiten(random.standard_normal((count, len(plan.free))))
    return moves
