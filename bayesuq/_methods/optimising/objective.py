"""What optimisers minimise: a loss for each member of a batch, with its derivatives."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._methods.optimising.perturbations import Noise, location_scale, perturbation
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size
from bayesuq._runtime.blocks import padded_indices
from bayesuq._runtime.programs import Program

# Array elements that one call may touch: small enough for Ctrl-C, large enough to hide the call.
_CALL_ELEMENTS = 4_000_000
_MAX_BATCH = 32
_MAX_BLOCK = 32


class Member(NamedTuple):
    """What sets one member's loss apart. On the host each array has a leading axis of members."""

    row_weights: Any = None
    noise: Noise | None = None
    tightening: Any = None  # (size,) precisions added to the prior's.
    leverages: Any = None  # (rows,) how much of each row the weights can fit at no cost.
    held: Any = None  # (size,) values at which to hold coordinates; NaN for the free ones.


@dataclass(frozen=True)
class Loss:
    """The negative log density, less the terms that are switched off."""

    prior: bool = True
    jacobian: bool = True
    rows: bool = True

    def __call__(
        self, bound: BoundModel, position: jax.Array, data: Any, member: Member, sites: Any = None
    ) -> jax.Array:
        """`sites` are the model's at this position, if it has been run there already."""
        terms = bound.add_up(sites or bound.sites(position, data))
        total = terms.rest
        for name in ("prior", "jacobian", "rows"):
            if getattr(self, name):
                total = total + getattr(terms, name)
        if member.noise is not None:
            total = total + perturbation(bound, position, data, member.noise)
        if member.tightening is not None:
            total = total - member.tightening @ position**2 / 2
        if member.leverages is not None:
            # This is how the log determinant of the precision depends on each row's noise.
            for name, site in bound.sites(position, data.reweighted(member.leverages)).items():
                if name in bound.structure.row_sites and (family := location_scale(site)):
                    log_scales = jnp.broadcast_to(jnp.log(family.scale), site.log_prob.shape)
                    total = total + jnp.sum(site.weight * log_scales)
        return -total


LIKELIHOOD = Loss(prior=False, jacobian=False)


def take(tree: Any, index: Any) -> Any:
    """Index every array of a pytree along its first axis."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def site_at(bound: BoundModel, coordinate: int) -> str:
    """The latent site that owns a coordinate of the position."""
    return next(
        name for name, block in bound.layout.items() if block.start <= coordinate < block.stop
    )


def _forward(both: Callable[..., Any], position: jax.Array, vectors: Any) -> tuple[Any, ...]:
    """The value and gradient that `both` gives, and the Hessian times each of `vectors`."""
    (value, gradient), (_, products) = jax.vmap(
        lambda vector: jax.jvp(both, (position,), (vector,)), out_axes=((None, None), 0)
    )(vectors)
    return value, gradient, products


def _reverse(both: Callable[..., Any], position: jax.Array, vectors: Any) -> tuple[Any, ...]:
    gradient, pull_back, value = jax.vjp(lambda point: both(point)[::-1], position, has_aux=True)
    return value, gradient, jax.lax.map(lambda vector: pull_back(vector)[0], vectors)


def _difference_steps(position: Any, vectors: Any) -> Any:
    """(k, 1) multiples of `vectors` (k, size) that balance rounding against a change of slope."""
    reach = np.finfo(position.dtype).eps ** (1 / 3) * (0.01 + abs(position))
    return 1 / (abs(vectors) / reach).max(axis=1, keepdims=True, initial=1e-30)


def _differenced(both: Callable[..., Any], position: jax.Array, vectors: Any) -> tuple[Any, ...]:
    steps = _difference_steps(position, vectors)
    points = jnp.vstack([position, position + steps * vectors, position - steps * vectors])
    values, gradients = jax.lax.map(both, points)
    ahead, behind = jnp.split(gradients[1:], 2)
    return values[0], gradients[0], (ahead - behind) / (2 * steps)


def _derivatives(
    bound: BoundModel,
    positions: Any,
    members: Member,
    vectors: Any,
    data: Any,
    *,
    loss: Loss,
    multiply: Callable[..., Any],
) -> tuple[jax.Array, ...]:
    def one(position: jax.Array, member: Member) -> tuple[jax.Array, ...]:
        own = data if member.row_weights is None else data.reweighted(member.row_weights)

        def own_loss(point: jax.Array) -> jax.Array:
            if member.held is None:
                return loss(bound, point, own, member)
            kept = jnp.where(jnp.isnan(member.held), point, member.held)
            return loss(bound, kept, own, member) + jnp.sum((point - kept) ** 2) / 2

        both = jax.value_and_grad(own_loss)
        return both(position) if vectors is None else multiply(both, position, vectors)

    return jax.vmap(one)(positions, members)


class Objective:
    """The losses of `count` members. Methods take positions (n, size) and whose they are, (n,)."""

    def __init__(
        self, bound: BoundModel, loss: Loss, members: Member | None = None, count: int = 1
    ) -> None:
        self.bound, self.loss = bound, loss
        self.members = Member() if members is None else members
        affordable = max(1, _CALL_ELEMENTS // data_size(bound))
        blocks = -(-bound.size // min(max(affordable, 4), _MAX_BLOCK))
        self._block = -(-bound.size // blocks)
        # Members are batched only while their temporaries stay in the cache.
        self._batch = min(count, max(1, affordable // self._block // 16), _MAX_BATCH)
        self._data = bound.data

    def evaluate(self, positions: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Losses (n,), not finite where the model is undefined, and gradients (n, size)."""
        if self.bound.size == self._block:
            # On a small model, computing Hessians in vain is cheaper than compiling twice.
            vectors = np.zeros((self._block, self.bound.size))
            values, gradients, _ = self._call(self.second_order, positions, index, vectors)
        else:
            values, gradients = self._call(self.first_order, positions, index, None)
        return _infinite_if_overflowed(values, gradients), gradients

    def products(self, positions: np.ndarray, index: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Each Hessian times each of `vectors` (k, size): (n, k, size)."""
        result = np.empty((len(positions), *vectors.shape))
        for start in range(0, len(vectors), self._block):
            part = vectors[start : start + self._block]
            padded = np.pad(part, ((0, self._block - len(part)), (0, 0)))
            products = self._call(self.second_order, positions, index, padded)[2]
            result[:, start : start + len(part)] = products[:, : len(part)]
        return result

    def hessians(self, positions: np.ndarray, index: np.ndarray) -> np.ndarray:
        """(n, size, size)."""
        products = self.products(positions, index, np.eye(self.bound.size))
        return (products + products.swapaxes(1, 2)) / 2

    def _call(
        self, program: Program, positions: np.ndarray, index: np.ndarray, vectors: Any
    ) -> list[np.ndarray]:
        dtype, parts = self.bound.dtype, []
        vectors = None if vectors is None else vectors.astype(dtype)
        for start in range(0, len(positions), self._batch):
            chosen = padded_indices(start, self._batch, len(positions))
            members = take(self.members, index[chosen])
            points = positions[chosen].astype(dtype)
            parts.append(program.numpy(points, members, vectors, self._data))
        return [np.concatenate(part)[: len(positions)] for part in zip(*parts, strict=True)]

    def _compile(self, vectors: np.ndarray | None) -> Program:
        positions = np.zeros((self._batch, self.bound.size), self.bound.dtype)
        members = take(self.members, np.zeros(self._batch, int))
        inputs = (_derivatives, positions, members, vectors, self._data)
        # A `custom_vjp` has no forward mode, and its rule may have no derivative at all.
        for multiply in (
            (_forward, _reverse) if self.bound.coordinates.has_second_derivatives else ()
        ):
            with suppress(TypeError, ValueError, NotImplementedError):
                return self.bound.compile(*inputs, loss=self.loss, multiply=multiply)
        return self.bound.compile(*inputs, loss=self.loss, multiply=_differenced)

    @cached_property
    def first_order(self) -> Program:
        return self._compile(None)

    @cached_property
    def second_order(self) -> Program:
        return self._compile(np.zeros((self._block, self.bound.size), self.bound.dtype))


class DifferencedObjective(Objective):
    """The negative log density of a small model, by `bound.density` alone: nothing to compile."""

    def __init__(self, bound: BoundModel) -> None:
        super().__init__(bound, Loss())

    def evaluate(self, positions: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = [self.bound.value_and_grad(position) for position in positions]
        values, gradients = (-np.array(part) for part in zip(*found, strict=True))
        return _infinite_if_overflowed(values, gradients), gradients

    def products(self, positions: np.ndarray, index: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        def at(position: np.ndarray) -> np.ndarray:
            steps = _difference_steps(position, vectors)
            ahead, behind = (
                self.evaluate(position + s * vectors, index)[1] for s in (steps, -steps)
            )
            return (ahead - behind) / (2 * steps)

        return np.array([at(position) for position in positions])


def _infinite_if_overflowed(values: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    finite = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
    return np.where(finite | np.isnan(values), values, np.inf)
