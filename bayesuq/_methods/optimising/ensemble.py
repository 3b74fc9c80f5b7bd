"""One engine for every method that optimises members: what differs is a `Recipe`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import jax
import numpy as np

from bayesuq._analysis.minibatches import require_rows
from bayesuq._analysis.starts import initial_positions, prior_positions
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.held_out.folds import FEWEST_ROWS, can_overfit
from bayesuq._methods.held_out.trained_noise import with_held_out_noise
from bayesuq._methods.optimising.given_weights import given_weight_checks
from bayesuq._methods.optimising.initial_weights import given_weights
from bayesuq._methods.optimising.modes import NEWTON_LIMIT, explain, minimise_members
from bayesuq._methods.optimising.newton import Optima, Status
from bayesuq._methods.optimising.objective import Loss, Member, Objective
from bayesuq._methods.optimising.perturbations import Noise, draw_noise
from bayesuq._methods.optimising.scales import site_names
from bayesuq._methods.optimising.spread import network_collapse_check, spread_checks
from bayesuq._methods.optimising.trainer import MAX_WATCHED_ROWS, Trainer, convergence_check
from bayesuq._model.bound import BoundModel, carried_mask
from bayesuq._model.unsampled import KEY_TAG
from bayesuq._progress import bar
from bayesuq._rewriting.training import for_training
from bayesuq._seeds import generator, split_key

_GROUP_ELEMENTS = 4_000_000
_WEAK_ANCHOR = 1e-6
_FEWEST_HELD_OUT = 4
_FEWEST_MASKS = 30


@dataclass(frozen=True, eq=False)
class Recipe:
    """What makes members differ, apart from where they start.

    Attributes:
        loss: The terms that each member optimises.
        num_members: How many there are.
        perturbed: Whether each is anchored to a prior draw and sees perturbed data.
        from_prior: Whether each keeps its prior draw in what the loss leaves open.
        row_weights: (members, rows) what each multiplies the rows' weights by.
        remedy: What to do if the members collapse.
    """

    loss: Loss
    num_members: int
    perturbed: bool = False
    from_prior: bool = False
    row_weights: np.ndarray | None = None
    remedy: str = "Use sample_then_optimize with its defaults, or laplace."


@dataclass(frozen=True, kw_only=True)
class Optimiser(Method):
    """The settings of methods that optimise. Subclasses document them."""

    _can_be_ok = False

    num_steps: int | None = None
    batch_size: int | None = None
    augment: Callable[..., Any] | None = None
    validation_fraction: float = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        fraction = self.validation_fraction
        if not (isinstance(fraction, Real) and 0 <= float(fraction) <= 0.5):
            raise DataError(f"validation_fraction must be between 0 and 0.5; got {fraction!r}.")
        if self.augment is not None and not callable(self.augment):
            raise DataError(f"augment must be a function of (key, batch); got {self.augment!r}.")

    def _prepared(self, bound: BoundModel) -> BoundModel:
        return for_training(bound)


def default_members(bound: BoundModel, *, for_networks: int) -> int:
    """As many members as take some seconds."""
    if bound.treatment.train_stochastically:
        return for_networks
    return 500 if bound.size <= 50 else 100 if bound.size <= NEWTON_LIMIT else 30


def full_data_notes(settings: Optimiser) -> tuple[str, ...]:
    """What becomes of the settings for networks on a model that is none."""
    if settings.augment is not None:
        raise UnsupportedModelError(
            "augment needs stochastic training, but a model with no hidden layer is optimised "
            "exactly. Add the augmented rows to the data and pass weights=, or use sgld."
        )
    if settings.batch_size is None:
        return ()
    return ("batch_size was not used: a model with no hidden layer is optimised on all rows.",)


def fit_members(
    bound: BoundModel, key: np.ndarray, recipe: Recipe, settings: Optimiser
) -> Approximation:
    """Optimise every member, and check the ensemble."""
    if not bound.treatment.train_stochastically:
        notes = full_data_notes(settings)
        result = _solve_members(bound.astype("float64"), key, recipe, settings.num_steps)
        return replace(result, notes=notes + result.notes)
    result = train_members(bound, key, recipe, settings)
    collapse = network_collapse_check(bound, result.positions[0])
    masked = with_masks(bound, key, replace(result, checks=(*result.checks, collapse)))
    return with_held_out_noise(bound, key, masked)


def _members(
    bound: BoundModel, recipe: Recipe, index: np.ndarray, draws: np.ndarray, keys: np.ndarray
) -> tuple[Member, tuple[str, ...]]:
    weights = None if recipe.row_weights is None else recipe.row_weights[index].astype(bound.dtype)
    if not recipe.perturbed:
        return Member(weights), ()
    noise, unanchored = draw_noise(bound, draws[index], keys[index])
    note = (
        f"No prior draw anchors {unanchored}: their priors cannot be sampled, or depend on other "
        "sites without being location-scale. Their spread comes from the data alone."
    )
    return Member(weights, noise), (note,) if unanchored else ()


def _solve_members(
    bound: BoundModel, key: np.ndarray, recipe: Recipe, num_steps: int | None
) -> Approximation:
    count = recipe.num_members
    prior_key, noise_key, safe_key = split_key(key, 3)
    draws, keys = prior_positions(bound, prior_key, count), split_key(noise_key, count)
    safe = initial_positions(bound, safe_key, 1)[0]
    each = min(bound.size, NEWTON_LIMIT) ** 2 * 10 + (bound.num_rows or 0) * 4
    groups = np.array_split(np.arange(count), -(-count // np.clip(_GROUP_ELEMENTS // each, 8, 250)))
    optima, gradients = Optima.empty(count, bound.size), np.zeros_like(draws)
    with bar("members", count) as advance:
        for index in groups:
            members, notes = _members(bound, recipe, index, draws, keys)
            if recipe.from_prior:
                # Gradient descent ends at the optimum nearest its start, and Newton's method at
                # any. A vanishing pull towards the start picks the same one.
                anchoring = np.full_like(
                    draws[index], _WEAK_ANCHOR / (1 + np.median(abs(draws))) ** 2
                )
                tilt = anchoring * np.nan_to_num(draws[index], posinf=0, neginf=0)
                members = members._replace(noise=Noise({}, {}, {}, {}, tilt), tightening=anchoring)
            objective = Objective(bound, recipe.loss, members, count)
            found = minimise_members(objective, draws[index], safe, num_steps)
            if Status.UNDEFINED in found.status:
                raise InferenceError(explain(bound, found, int(found.status.argmax())))
            optima.put(index, found, slice(None))
            objective.members = _unperturbed(members)
            gradients[index] = objective.evaluate(found.positions, index - index[0])[1]
            advance(len(index))
    failed = np.flatnonzero(optima.status)
    reason = explain(bound, optima, int(failed[0])) if len(failed) else ""
    converged = Check.at_most(
        "unconverged_members",
        len(failed),
        0,
        f"{len(failed)} of {count} members did not converge. {reason}",
    )
    checks = spread_checks(
        bound, optima.positions, gradients, recipe.remedy, centred=recipe.perturbed
    )
    return Approximation(optima.positions[None], checks=(converged, *checks), notes=notes)


def _unperturbed(members: Member) -> Member:
    """Members with the model's own loss, in arrays that suit the same compiled code."""
    weights = None if members.row_weights is None else np.ones_like(members.row_weights)
    return jax.tree.map(np.zeros_like, members)._replace(row_weights=weights)


def _hold_out(counts: np.ndarray, fraction: float, random: np.random.Generator) -> np.ndarray:
    """Which rows a member is judged on. Rows that it did not draw stay wholly unseen."""
    drawn = random.permutation(np.flatnonzero(counts))
    fewest = max(1, min(_FEWEST_HELD_OUT, len(drawn) // 3))
    count = np.clip(round(fraction * len(drawn)), fewest, MAX_WATCHED_ROWS)
    held = np.zeros(len(counts), bool)
    held[drawn[:count]] = True
    return held


def _can_hold_out(bound: BoundModel, fraction: float) -> bool:
    try:
        require_rows(bound, "Validation")
    except UnsupportedModelError:
        return False
    return fraction > 0 and (bound.num_rows or 0) >= FEWEST_ROWS


def train_members(
    bound: BoundModel, key: np.ndarray, recipe: Recipe, settings: Optimiser
) -> Approximation:
    """Train networks, each stopped where it best predicts training rows held out from it."""
    count, fraction = recipe.num_members, settings.validation_fraction
    trainer_key, prior_key, noise_key, member_key = split_key(key, 4)
    trainer = Trainer(
        bound,
        trainer_key,
        num_steps=settings.num_steps,
        batch_size=settings.batch_size,
        augment=settings.augment,
        loosen=not (recipe.perturbed or recipe.from_prior),
    )
    draws = prior_positions(bound, prior_key, count) if recipe.perturbed else np.empty(0)
    members, notes = _members(bound, recipe, np.arange(count), draws, split_key(noise_key, count))
    # A trained network has seen every row, so none can tell when to stop.
    guarded = not bound.treatment.is_trained and _can_hold_out(bound, fraction)
    if fraction and not (guarded or bound.treatment.is_trained) and can_overfit(bound):
        raise UnsupportedModelError(
            f"A network is stopped early on held-out rows, which takes at least {FEWEST_ROWS} "
            "independent ones. Use mclmc, or pass validation_fraction=0 to train it to its mode."
        )
    keys = [split_key(own, 3) for own in split_key(member_key, count)]
    start_keys, splits, run_keys = np.stack(keys, axis=1)
    held_out = None
    if guarded:
        weights = members.row_weights
        weights = np.ones((count, bound.num_rows or 0), bound.dtype) if weights is None else weights
        held = np.array(
            [_hold_out(weights[i], fraction, generator(splits[i])) for i in range(count)]
        )
        held_out, members = weights * held, members._replace(row_weights=weights * ~held)
    starts = np.array([trainer.start(own, shrunken=not recipe.from_prior) for own in start_keys])
    with bar("training", count * trainer.num_steps) as advance:
        results = trainer.train(
            recipe.loss,
            starts,
            run_keys,
            members,
            frozen=trainer.scales.of_priors,
            held_out=held_out,
            advance=advance,
        )
    if guarded:
        notes += (
            f"Each network held out {held.mean():.0%} of its training rows and kept the weights "
            "that predicted them best, so that it cannot grow overconfident.",
        )
    elif bound.treatment.is_trained:
        notes += (
            "Training went on from the weights given"
            + (
                ", so the members are more alike than networks trained apart." if count > 1 else "."
            ),
        )
    elif fraction:
        notes += ("The rows cannot be held out, and far outnumber the weights, so all trained it.",)
    if trainer.loosened:
        notes += (
            f"The scales {trainer.loosened} are fixed high in their priors, since a mode under "
            "their medians underfits.",
        )
    if fixed := [
        n for n in site_names(bound, trainer.scales.of_priors) if n not in trainer.loosened
    ]:
        notes += (f"The prior scales {fixed} have no useful optimum and kept their prior medians.",)
    positions = np.array([result.position for result in results])
    return Approximation(positions[None], checks=(convergence_check(results),), notes=notes)


def trained_network(bound: BoundModel, key: np.ndarray, settings: Optimiser) -> Approximation:
    """One network: the model's own if that is trained, with checks on that claim."""
    if not bound.treatment.is_trained:
        return train_members(bound, key, Recipe(Loss(jacobian=False), 1), settings)
    position = np.nan_to_num(given_weights(bound)).astype(bound.dtype)
    checks = given_weight_checks(bound, position, key)
    return Approximation(position[None, None], checks=checks)


def with_masks(
    bound: BoundModel, key: np.ndarray, answer: Approximation, least: int = _FEWEST_MASKS
) -> Approximation:
    """If the model draws noise as it predicts, each network as several draws with their own."""
    if not (is_seed := carried_mask(bound, KEY_TAG)).any():
        return answer
    repeats = -(-least // answer.positions.shape[1])
    positions = np.repeat(answer.positions, repeats, axis=1)
    # Whole numbers that float32 holds exactly.
    positions[0, :, is_seed] = generator(key).integers(2**24, size=positions.shape[1])
    note = f"The model draws noise as it predicts, so each network is {repeats} of the draws."
    return replace(answer, positions=positions, notes=(*answer.notes, note))
