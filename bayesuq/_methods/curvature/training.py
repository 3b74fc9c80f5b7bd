"""Train a network for Laplace's method, beside copies that each leave out a fold of the rows.

Scales are tuned by the marginal likelihood as training goes on. With about a weight for each row
that runs away, towards no noise and a vast prior. So the rows held out choose the round to keep,
and then how much narrower the prior should be.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.curvature.evidence import MAX_LOG_CHANGE, settled_check, update_scales
from bayesuq._methods.curvature.gaussians import CentredGaussian
from bayesuq._methods.curvature.plan import LaplacePlan
from bayesuq._methods.held_out.adjustments import HeldOutLoss
from bayesuq._methods.held_out.folds import Fold, fold_of, split_rows
from bayesuq._methods.held_out.noise import Noise
from bayesuq._methods.optimising.objective import Loss, Member
from bayesuq._methods.optimising.perturbations import location_scale
from bayesuq._methods.optimising.scales import has_minibatches, site_mask, survey
from bayesuq._methods.optimising.trainer import Trained, convergence_check
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._runtime.programs import stack
from bayesuq._seeds import generator, split_key

_TRAINING_ROUNDS = 6
_MAX_LEVERAGE = 0.9
_MAX_NARROWINGS = 6
# The factor on the prior's precision, from one to the next.
_NARROWING = 3.0
# In nats for each held-out row: a difference too small to act on, and two that end the search.
_NEGLIGIBLE, _CLEARLY_WORSE, _FAR_WORSE = 0.005, 0.03, 0.1


class TrainedNetwork(NamedTuple):
    """A mode, and the folds that judge it; none if no rows were held out.

    Attributes:
        tightening: (size,) precisions added to the prior's.
    """

    position: np.ndarray
    tightening: np.ndarray
    checks: tuple[Check, ...]
    folds: tuple[Fold, ...] = ()


def _squared_moves(bound: BoundModel, position: Any, move: Any, data: Any) -> jax.Array:
    """(rows,) the squared change of each row's linearised location, in units of its scale."""

    def locations(point: jax.Array) -> list[jax.Array]:
        sites = bound.sites(point, data)
        return [
            jnp.broadcast_to(
                family.loc * stop_gradient(jnp.sqrt(site.weight) / family.scale),
                site.log_prob.shape,
            )
            for site in (sites[name] for name in bound.structure.row_sites)
            if (family := location_scale(site))
        ]

    changes = jax.jvp(locations, (position,), (move,))[1]
    squares = jnp.hstack([change.reshape(len(change), -1) ** 2 for change in changes])
    return squares.mean(axis=1)


def _leverages(
    plan: LaplacePlan, position: np.ndarray, gaussian: CentredGaussian, key: np.ndarray
) -> np.ndarray:
    """(rows,) each row's linearised variance over its noise variance, estimated from draws."""
    bound = plan.bound
    count = int(np.clip(2e9 / bound.size / (bound.num_rows or 1), 8, 128))
    moves = np.zeros((count, bound.size), bound.dtype)
    moves[:, plan.free] = gaussian.unwhiten(generator(key).standard_normal((count, len(plan.free))))
    position = position.astype(bound.dtype)
    program = bound.compile(_squared_moves, position, moves[0], bound.data)
    squares = [program.numpy(position, move, bound.data) for move in moves]
    return np.minimum(np.mean(squares, axis=0), _MAX_LEVERAGE)


class _Copies:
    """The network, and its copies for the folds, as rows of `positions` (1 + folds, size)."""

    def __init__(self, plan: LaplacePlan, key: np.ndarray) -> None:
        self.plan, bound = plan, plan.bound
        # Trained weights have seen every row, and so would their copies.
        self.is_judged = plan.tuning.holds_out and not bound.treatment.is_trained
        self.splits = np.zeros((0, bound.num_rows or 0), bool)
        if self.is_judged and not plan.tuning.validation:
            self.splits = split_rows(bound, generator(key), bound.size)
        self._folds = [
            fold_of(bound, np.empty(0), held, int(self.splits.sum(axis=1).max()))
            for held in self.splits
        ]

    def train(
        self,
        starts: np.ndarray,
        member: Member,
        frozen: np.ndarray,
        key: np.ndarray,
        steps: int,
        advance: Callable[[int], object],
    ) -> tuple[np.ndarray, Trained]:
        """Where each one ends, and the network's own result."""
        dtype, count = self.plan.bound.dtype, len(starts)
        members = stack([jax.tree.map(lambda array: array.astype(dtype), member)] * count)
        if len(self.splits):
            weights = np.vstack([np.ones(self.splits.shape[1]), ~self.splits]).astype(dtype)
            members = members._replace(row_weights=weights)
        keys = np.array(split_key(key, count))
        found = self.plan.trainer.train(
            Loss(), starts, keys, members, frozen=frozen, advance=advance, num_steps=steps
        )
        return np.array([each.position for each in found], float), found[0]

    def folds(self, positions: np.ndarray) -> tuple[Fold, ...]:
        if self.is_judged and self.plan.tuning.validation:
            return (Fold(self.plan.bound, positions[0], self.plan.tuning.validation),)
        pairs = zip(self._folds, positions[1:], strict=True)
        return tuple(fold._replace(position=position) for fold, position in pairs)

    def loss(self, positions: np.ndarray) -> float:
        """For each held-out row, once overconfidence is taken out. Zero if they may not choose."""
        if not (self.is_judged and self.plan.tuning.spread):
            return 0.0
        has_noise = bool(self.plan.noise_at(positions[0]).any())
        return HeldOutLoss(self.folds(positions), has_noise).without_spread()[1]


class _Stage(NamedTuple):
    loss: float
    positions: np.ndarray
    network: TrainedNetwork


def _prior_precisions(plan: LaplacePlan, position: np.ndarray) -> np.ndarray:
    """(size,) of the weights with a zero-mean normal prior, and zero for other coordinates."""
    found = survey(plan.bound, position)
    is_normal = site_mask(plan.bound, found.normal) & (found.prior_locations == 0)
    return np.where(is_normal & ~plan.trainer.scales.all, found.prior_scales**-2.0, 0).astype(float)


def train_network(plan: LaplacePlan, key: np.ndarray) -> TrainedNetwork:
    """Train a network's weights and tune its scales in turn."""
    start_key, split_rows_key, tuning_key, narrowing_key = split_key(key, 4)
    copies, total = _Copies(plan, split_rows_key), plan.trainer.num_steps
    starts = np.tile(plan.trainer.start(start_key), (1 + len(copies.splits), 1))
    with bar("training", len(starts) * total) as advance:
        best = _with_tuned_scales(copies, starts, tuning_key, advance)
    if copies.is_judged and plan.tuning.spread:
        best = _with_narrower_prior(copies, best, narrowing_key)
    return best.network._replace(folds=copies.folds(best.positions))


def _with_tuned_scales(
    copies: _Copies, positions: np.ndarray, key: np.ndarray, advance: Callable[[int], object]
) -> _Stage:
    """The noise is trained with the weights, and kept from fitting their residuals by leverages."""
    plan, bound = copies.plan, copies.plan.bound
    frozen = plan.held & plan.scales.of_priors
    noisy = (
        plan.tunes_scales
        and survey(bound, positions[0]).noise_slope.any()
        and has_minibatches(bound)
    )
    leverages = np.zeros(bound.num_rows or 0) if noisy else None
    total, rounds = plan.trainer.num_steps, _TRAINING_ROUNDS if noisy or plan.is_tuning else 0
    each, change, tightening = max(1, total // (rounds + 2)), 0.0, np.zeros(bound.size)
    stages: list[_Stage] = []
    for round_key in split_key(key, rounds + 1):
        if stages:
            curvature, gaussian = plan.expand(positions[0], tightening, round_key)
            if noisy:
                leverages = _leverages(plan, positions[0], gaussian, round_key)
            move, tightening, change = update_scales(
                plan, curvature, gaussian, plan.tuned & frozen, regauge=True
            )
            positions = move(positions)
        steps = each if stages else max(1, total - rounds * each)
        member = Member(tightening=tightening, leverages=leverages)
        positions, trained = copies.train(positions, member, frozen, round_key, steps, advance)
        network = TrainedNetwork(positions[0], tightening, (convergence_check([trained]),))
        stages.append(_Stage(copies.loss(positions), positions, network))
    least = min(stage.loss for stage in stages)
    best = [stage for stage in stages if stage.loss <= least + _NEGLIGIBLE][-1]
    if best is not stages[-1]:
        return best
    # Rectifiers let one layer's scale creep up as the next one's creeps down, which does no harm.
    checks = (*best.network.checks, *settled_check(plan, change, 0.95 * MAX_LOG_CHANGE))
    return best._replace(network=best.network._replace(checks=checks))


def _with_narrower_prior(copies: _Copies, best: _Stage, key: np.ndarray) -> _Stage:
    """Train on under ever narrower priors, with the scales held, while held-out rows gain.

    The noise is held at the held-out error. One that had shrunk to the residuals of an exact fit
    would leave the prior no say.
    """
    plan, positions, first = copies.plan, best.positions, best.network
    precisions = _prior_precisions(plan, first.position)
    steps = max(1, plan.trainer.num_steps // (_TRAINING_ROUNDS + 2))
    # No leverages, in the form that the compiled steps of the rounds took.
    noisy = plan.tunes_scales and survey(plan.bound, first.position).noise_slope.any()
    leverages = np.zeros(plan.bound.num_rows or 0) if noisy else None
    noise = plan.noise_at(first.position)
    if noise.any():
        change = HeldOutLoss(copies.folds(positions), True).without_spread()[0]
        wanted = noise, change.levels, change.variation
        positions = np.array([Noise(plan.bound, own).moved(*wanted) for own in positions])
    frozen, last = plan.held | noise, np.inf
    with bar("narrowing", _MAX_NARROWINGS * len(positions) * steps) as advance:
        for number, own_key in enumerate(split_key(key, _MAX_NARROWINGS), int(not noise.any())):
            factor = _NARROWING**number
            tightening = factor * (precisions + first.tightening) - precisions
            member = Member(tightening=tightening, leverages=leverages)
            positions, trained = copies.train(positions, member, frozen, own_key, steps, advance)
            loss = copies.loss(positions)
            if loss < best.loss - _NEGLIGIBLE:
                checks = (convergence_check([trained]),)
                network = TrainedNetwork(positions[0], tightening, checks)
                best = _Stage(loss, positions, network)
            elif loss > last + _CLEARLY_WORSE or loss > best.loss + _FAR_WORSE:
                break
            last = min(last, loss)
    return best
