"""Positions to start from, which cover the prior, and exact draws from it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.few_rows import few_rows
from bayesuq._analysis.rough_prior import rough_prior_positions
from bayesuq._analysis.validation import explain_no_start
from bayesuq._model.bound import BoundModel, carried_mask
from bayesuq._model.coordinates import Coordinates, flatten, sites_at
from bayesuq._model.evaluation import at_positions
from bayesuq._model.sites import Message, bijection_of, run_model
from bayesuq._model.source import Batch
from bayesuq._model.unsampled import STATE_TAG
from bayesuq._seeds import derive_key, generator, split_key

# Unscaled inputs overflow unless coefficients are small; a bound on the data may lie far out.
_SHRINKING = (2.0, 2.0, 0.5, 0.5, 0.1, 0.1, 1e-2, 1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 1e-10)
_GROWING = (2.0,) * 30 + (5.0, 10.0, 20.0) * 20
_REASONABLE = 1e15
_TRIES_PER_SITE = 3
_MENDING_STEPS = 2000
_earlier: ContextVar[np.ndarray | None] = ContextVar("earlier_draws", default=None)


@contextmanager
def starting_from(draws: np.ndarray | None) -> Iterator[None]:
    """Have methods start from `draws`, (count, size) in the model's own coordinates."""
    token = _earlier.set(draws)
    try:
        yield
    finally:
        _earlier.reset(token)


def earlier_draws() -> np.ndarray | None:
    return _earlier.get()


def located(bound: BoundModel, positions: np.ndarray) -> np.ndarray:
    """Positions in the model's own coordinates, (count, any), in those of `bound`."""
    is_rewritten = type(bound.coordinates) is not Coordinates
    return (at_positions(bound, _locate, positions) if is_rewritten else positions).astype(float)


def _locate(bound: BoundModel, position: Any, data: Batch) -> Any:
    sites = sites_at(bound.source.function, bound.structure.layout, position, data.arguments)
    return bound.coordinates.locate(bound.source.function, sites, data)


def initial_positions(bound: BoundModel, key: np.ndarray, count: int) -> np.ndarray:
    """Starts, (count, size), each with a finite density and gradient.

    They are spread over the prior as far as the data allow. A network's stay near the origin.
    """
    if (earlier := earlier_draws()) is not None and earlier.shape[1] == bound.structure.size:
        chosen = located(
            bound, np.resize(generator(key).permutation(earlier), (count, earlier.shape[1]))
        )
        if all(np.isfinite(np.hstack(bound.value_and_grad(each))).all() for each in chosen):
            return chosen.astype(bound.dtype)
    keys = split_key(key, count)
    starts = np.stack([_start(bound, one) for one in keys])
    if bound.treatment.train_stochastically:
        return starts
    shape = (_TRIES_PER_SITE, bound.size)
    noise = [generator(split_key(one, 1)[0]).standard_normal(shape).clip(-2, 2) for one in keys]
    proposals = rough_prior_positions(bound, np.vstack(noise)).reshape(count, *shape)
    return np.stack(
        [_into_prior(bound, starts[i], proposals[i], bold=i % 2 == 1) for i in range(count)]
    )


def _into_prior(
    bound: BoundModel, start: np.ndarray, proposals: np.ndarray, *, bold: bool
) -> np.ndarray:
    """Move each site to a value from its prior, unless the density is lower there.

    Most of a vague prior is a plateau or an overflow, so its site stays near the origin. A `bold`
    start also takes values that are about as bad as those it has, and so goes further afield.
    """
    best = bound.value_and_grad(start)[0]
    for block in bound.layout.values():
        span = slice(block.start, block.stop)
        for proposal in proposals:
            trial = start.copy()
            trial[span] = proposal[span]
            # A model that solves equations may raise where they have no solution.
            with suppress(jax.errors.JaxRuntimeError):
                value, gradient = bound.value_and_grad(trial)
                least = best - bold * (10 + bound.size + abs(best))
                if least < value < np.inf and np.isfinite(gradient).all():
                    start, best = trial, max(best, value)
                    break
    return start


def reference_position(bound: BoundModel) -> np.ndarray:
    """One fixed position with a finite density, or a refusal that says why there is none."""
    return bound.derived(_reference_position)


def _reference_position(bound: BoundModel) -> np.ndarray:
    return _start(bound, split_key(derive_key(0, "validation"), 1)[0])


def _start(bound: BoundModel, key: np.ndarray) -> np.ndarray:
    best, best_value = None, -np.inf
    for number, position in enumerate(_proposals(bound, key)):
        position[carried_mask(bound, STATE_TAG)] = 1  # Some are variances.
        value, gradient = few_rows(bound).value_and_grad(position)
        if np.isfinite(value) and np.isfinite(gradient).all() and value > best_value:
            best, best_value = position, value
        if best is not None and (best_value > -_REASONABLE or number >= len(_SHRINKING)):
            return best
    raise explain_no_start(few_rows(bound))


def _proposals(bound: BoundModel, key: np.ndarray) -> Iterator[np.ndarray]:
    rng = generator(key)
    for radius in _SHRINKING + _GROWING:
        yield rng.uniform(-radius, radius, bound.size).astype(bound.dtype)
    yield from prior_positions(bound, key, 64)
    # Many scales with unbounded priors are all positive in hardly any of those.
    for radius in _SHRINKING[:6]:
        yield rng.uniform(0, radius, bound.size).astype(bound.dtype)
    yield _mended(bound, rng)


def _mended(bound: BoundModel, rng: np.random.Generator) -> np.ndarray:
    """A position with few invalid terms, found by changing one site or element at a time."""
    few, position = few_rows(bound), rng.uniform(0, 1, bound.size).astype(bound.dtype)
    program = few.compile(_count_invalid, position, few.data, quick=True)
    least, blocks = program.numpy(position, few.data), list(bound.layout.values())
    for attempt in range(_MENDING_STEPS):
        block, trial = blocks[attempt % len(blocks)], position.copy()
        span = np.arange(block.start, block.stop)
        span = span if rng.random() < 0.5 or not len(span) else rng.choice(span, 1)
        trial[span] = rng.choice([-1, 1]) * rng.uniform(0, rng.choice([0.1, 2, 20]), len(span))
        if (count := program.numpy(trial, few.data)) <= least:
            position, least = trial, count
        if not least:
            break
    return position


def _count_invalid(bound: BoundModel, position: Any, data: Batch) -> Any:
    terms = [s.log_prob for s in bound.sites(position, data).values() if s.role != "deterministic"]
    return sum(jnp.sum(~jnp.isfinite(each)) for each in terms)


def _prior_position(bound: BoundModel, key: Any, data: Batch) -> Any:
    def latent(message: Message) -> Any:
        site_key, shape = message["kwargs"]["rng_key"], message["kwargs"]["sample_shape"]
        if bound.structure.sites[message["name"]].can_sample:
            return message["fn"].sample(site_key, shape)
        bijection, shape = bijection_of(message)
        return bijection(jax.random.uniform(site_key, shape, minval=-2.0, maxval=2.0))

    return flatten(
        bound.structure.layout, run_model(bound.source.function, data.arguments, latent, key=key)
    )


def _prior_positions(bound: BoundModel, keys: Any, data: Batch) -> Any:
    return jax.lax.map(lambda key: _prior_position(bound, key, data), keys)


def prior_positions(bound: BoundModel, key: np.ndarray, count: int) -> np.ndarray:
    inputs = (split_key(key, count), bound.data)
    return np.array(bound.compile(_prior_positions, *inputs, quick=True).numpy(*inputs))
