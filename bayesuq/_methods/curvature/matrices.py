"""The precision of a Laplace approximation: the exact Hessian, or Gauss-Newton's.

Gauss-Newton's matrix is the prior's curvature plus the Fisher information of the rows. That is a
sum of outer products of gradients, which are computed a block at a time and never all kept.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.lax import stop_gradient
from scipy.linalg.blas import dsyrk

from bayesuq._analysis.minibatches import minibatch, require_minibatches
from bayesuq._errors import InferenceError, UnsupportedModelError
from bayesuq._families.wrappers import core
from bayesuq._methods.optimising.objective import Loss, Objective
from bayesuq._methods.optimising.scales import survey
from bayesuq._model.bound import BoundModel
from bayesuq._runtime.blocks import padded_indices

_FISHER_SAMPLES = 32
_ROUGH_BUDGET = 2048
_BLOCK_ELEMENTS = 2_000_000
_ONLY = np.zeros(1, int)
_PROBES = 32
_MANY_COORDINATES = 5000

T = TypeVar("T")


class Hessian:
    """The negative Hessian of the log density at `position`, in the coordinates `free`.

    `tightening`, (size,), is added to the prior's precision.
    """

    def __init__(
        self, bound: BoundModel, position: np.ndarray, free: np.ndarray, tightening: np.ndarray
    ) -> None:
        self.bound, self.position, self.free = bound, position, free
        self.tightening = tightening
        self._objective = Objective(bound, Loss())
        self._kept: dict[str, Any] = {}

    def kept(self, name: str, compute: Callable[[], T]) -> T:
        """Something that does not depend on `tightening`, computed once."""
        if name not in self._kept:
            self._kept[name] = compute()
        found: T = self._kept[name]
        return found

    def products(self, vectors: np.ndarray) -> np.ndarray:
        """The matrix times each of `vectors` (k, free)."""
        return self._multiply(self._objective, vectors) + vectors * self.tightening[self.free]

    def dense(self) -> np.ndarray:
        """(free, free)."""
        matrix = np.vstack([self.products(units) for _, units in self._unit_vectors()])
        return (matrix + matrix.T) / 2

    def diagonal(self) -> np.ndarray:
        """(free,)."""
        return np.concatenate(
            [np.diagonal(self.products(units), start) for start, units in self._unit_vectors()]
        )

    @property
    def prior(self) -> np.ndarray:
        """(free,) the precision of each coordinate before any row is seen.

        A Laplace prior has no curvature and a Student's t has a negative one in its tails, so a
        location-scale prior counts for at least half of what a normal one of its scale would.
        """
        scales = self.kept("scales", lambda: survey(self.bound, self.position).prior_scales)
        return np.maximum(self._prior_diagonal, np.nan_to_num(0.5 / scales[self.free] ** 2))

    @cached_property
    def _prior_objective(self) -> Objective:
        return Objective(self.bound, Loss(rows=False))

    @property
    def _prior_diagonal(self) -> np.ndarray:
        return self.kept("prior", self._probe_prior) + self.tightening[self.free]

    def _probe_prior(self) -> np.ndarray:
        """Hutchinson's estimate, which each probe gives exactly if the priors are independent."""
        random = np.random.default_rng(0)

        def probe(count: int) -> np.ndarray:
            signs = random.choice([-1.0, 1.0], (count, len(self.free)))
            return signs * self._multiply(self._prior_objective, signs)

        # Two probes of a few coordinates could agree by chance.
        first = probe(2 if len(self.free) > _MANY_COORDINATES else _PROBES)
        if len(first) == _PROBES or np.array_equal(*first):
            return first.mean(axis=0)
        return probe(_PROBES).mean(axis=0)

    def _multiply(self, objective: Objective, vectors: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(vectors), self.bound.size))
        whole[:, self.free] = vectors
        return objective.products(self.position[None], _ONLY, whole)[0][:, self.free]

    def _unit_vectors(self) -> Iterator[tuple[int, np.ndarray]]:
        size, block = len(self.free), int(np.clip(_BLOCK_ELEMENTS // self.bound.size, 8, 512))
        for start in range(0, size, block):
            yield start, np.eye(min(block, size - start), size, start)


def _whitened(name: str, site: Any, key: jax.Array) -> jax.Array:
    """Values, (k, *batch), whose gradients' outer products sum to the site's Fisher information."""
    family, shape = core(site.distribution), site.log_prob.shape
    kind = type(family)
    if kind is dist.Normal:
        values = [family.loc / stop_gradient(family.scale), 2**0.5 * jnp.log(family.scale)]
    elif kind is dist.Poisson:
        values = [2 * jnp.sqrt(family.rate + 1e-30)]
    elif kind in (dist.BernoulliLogits, dist.BinomialLogits):
        spread = jax.nn.sigmoid(family.logits) * jax.nn.sigmoid(-family.logits)
        values = [
            family.logits * stop_gradient(jnp.sqrt(getattr(family, "total_count", 1) * spread))
        ]
    elif kind in (dist.BernoulliProbs, dist.BinomialProbs):
        spread = jnp.maximum(family.probs * (1 - family.probs), 1e-30)
        values = [
            family.probs * stop_gradient(jnp.sqrt(getattr(family, "total_count", 1) / spread))
        ]
    elif isinstance(family, dist.CategoricalLogits | dist.CategoricalProbs):
        roots = jnp.broadcast_to(
            2 * jnp.sqrt(family.probs + 1e-30), (*shape, family.probs.shape[-1])
        )
        return jnp.moveaxis(roots, -1, 0)
    else:
        try:
            draws = site.distribution.expand(shape).sample(key, (_FISHER_SAMPLES,))
        except NotImplementedError:
            raise UnsupportedModelError(
                f"Gauss-Newton needs draws from the likelihood of {name!r}, which cannot be "
                "sampled. Use curvature='hessian'."
            ) from None
        return site.distribution.log_prob(stop_gradient(draws)) / _FISHER_SAMPLES**0.5
    return jnp.stack([jnp.broadcast_to(value, shape) for value in values])


def _gradients(
    bound: BoundModel, position: Any, rows: Any, shares: Any, columns: Any, seed: Any, data: Any
) -> tuple[jax.Array, int]:
    """For each group of rows, the gradient of one whitened value, or of a random signed sum."""

    def one(indices: Any, share: Any, column: Any, key: Any) -> tuple[jax.Array, int]:
        batch = minibatch(bound, data, indices).reweighted(share)

        def values(point: jax.Array) -> jax.Array:
            parts, sites = [], bound.sites(point, batch)
            for number, name in enumerate(bound.structure.row_sites):
                whitened = _whitened(name, sites[name], jax.random.fold_in(key, number + 1))
                weight = sites[name].weight
                parts.append(jnp.where(weight > 0, whitened * jnp.sqrt(weight), 0).ravel())
            return jnp.concatenate(parts)

        outputs, pull_back = jax.vjp(values, position)
        signs = jax.random.rademacher(key, outputs.shape, outputs.dtype)
        chosen = jnp.where(column < 0, signs, jnp.arange(outputs.size) == column)
        return pull_back(chosen)[0], outputs.size

    return jax.vmap(one, out_axes=(0, None))(rows, shares, columns, seed)


class GaussNewton(Hessian):
    """Gauss-Newton's matrix: exact if `budget` gradients are enough, and else unbiased."""

    def __init__(
        self,
        bound: BoundModel,
        position: np.ndarray,
        free: np.ndarray,
        tightening: np.ndarray,
        key: np.ndarray,
        budget: int,
    ) -> None:
        super().__init__(bound, position, free, tightening)
        require_minibatches(bound, "Gauss-Newton curvature")
        self._key, self._budget = key, budget

    def retighten(self, tightening: np.ndarray) -> None:
        """Change the prior's added precision. What the rows say is not computed again."""
        self.tightening = tightening

    def gradients(self, *, rough: bool = False) -> Iterator[np.ndarray]:
        """Blocks (k, free) of vectors whose outer products sum to the Fisher information.

        `rough` ones are fewer, and independent of the others.
        """
        bound, random = self.bound, np.random.default_rng([*self._key, int(rough)])
        count = bound.num_rows or 0
        group = -(-count // self._budget)
        # The last group is padded with rows that get no weight.
        order = np.pad(random.permutation(count), (0, -count % group)).reshape(-1, group)
        shares = (np.arange(order.size) < count).reshape(order.shape) * group / count
        block = int(np.clip(_BLOCK_ELEMENTS // (bound.size * min(group, 8)), 4, 256))
        position = self.position.astype(bound.dtype)

        def inputs(groups: np.ndarray, columns: np.ndarray, seeds: np.ndarray) -> tuple[Any, ...]:
            return (
                position,
                order[groups],
                shares[groups].astype(bound.dtype),
                columns,
                seeds,
                bound.data,
            )

        first = np.zeros(block, int)
        example = inputs(first, first, np.zeros((block, 2), np.uint32))
        program = bound.compile(_gradients, *example)
        budget = min(self._budget, _ROUGH_BUDGET) if rough else self._budget
        width, affordable = int(program(*example)[1]), max(1, budget // len(order))
        exact = width <= affordable
        repeats = width if exact else affordable
        groups, columns = np.divmod(np.arange(len(order) * repeats), repeats)
        seeds = random.integers(2**32, size=(len(groups), 2), dtype=np.uint32)
        for start in range(0, len(groups), block):
            part = padded_indices(start, block, len(groups))
            chosen = columns[part] if exact else first - 1
            found = np.asarray(program(*inputs(groups[part], chosen, seeds[part]))[0])
            found = found[: len(groups) - start]
            found = found if len(self.free) == bound.size else found.take(self.free, axis=1)
            found = found.astype(float, copy=False)
            lengths = np.einsum("ij,ij->i", found, found)
            if not np.isfinite(lengths).all():
                raise InferenceError(
                    "The Fisher information is not finite. Use curvature='hessian', or nuts."
                )
            found = found if lengths.all() else found[lengths > 0]
            yield found if exact else found / np.sqrt(repeats)

    def products(self, vectors: np.ndarray) -> np.ndarray:
        return sum(
            ((vectors @ block.T) @ block for block in self.gradients()), vectors * self.prior
        )

    def dense(self) -> np.ndarray:
        floor = np.maximum(self.prior - self._prior_diagonal, 0) * (self.prior > 0)
        return self.kept("dense", self._dense) + np.diag(floor + self.tightening[self.free])

    def _dense(self) -> np.ndarray:
        prior = self._prior_objective
        matrix = np.vstack([self._multiply(prior, units) for _, units in self._unit_vectors()])
        # Only one triangle is summed, in place: a fresh matrix for each block costs as much again.
        lower = np.zeros(matrix.shape, order="F")
        for block in filter(len, self.gradients()):
            lower = dsyrk(1.0, block.T, 1.0, lower, lower=True, overwrite_c=True)
        return matrix + lower + np.tril(lower, -1).T

    def diagonal(self) -> np.ndarray:
        squares = (np.einsum("ij,ij->j", block, block) for block in self.gradients())
        return self.prior + self.kept("diagonal", lambda: sum(squares))
