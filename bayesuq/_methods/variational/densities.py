"""The log density and its gradient at many positions, for optimisers that run on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from bayesuq._analysis.minibatches import augmented, minibatch, require_minibatches
from bayesuq._errors import DataError
from bayesuq._model.bound import BoundModel
from bayesuq._runtime.blocks import padded_indices

Augment = Callable[[Any, dict[str, Any]], dict[str, Any]]
_MAX_BLOCK = 32
# Rows times positions in one call, which bounds its memory and keeps Ctrl-C prompt.
_MAX_BLOCK_ROWS = 2**20


@dataclass(frozen=True)
class Batching:
    """What one evaluation of the density sees of the data.

    Attributes:
        size: Rows in a minibatch, or `None` for all of them.
        augment: The user's function of (key, batch), if any.
    """

    size: int | None = None
    augment: Augment | None = None

    @classmethod
    def checked(cls, bound: BoundModel, size: int | None, augment: Augment | None) -> Self:
        """Refuse what `problem` cannot support. A batch of all the rows is no minibatch."""
        if augment is not None:
            if not callable(augment):
                raise DataError(f"augment must be a function of (key, batch); got {augment!r}.")
            require_minibatches(bound, "augment")
        if size is None or size >= (bound.num_rows or np.inf):
            return cls(None, augment)
        require_minibatches(bound, "batch_size")
        return cls(size, augment)

    def view(self, bound: BoundModel, data: Any, indices: Any, key: Any) -> Any:
        """The data with rows `indices` (size,), augmented by `key`. Traceable."""
        if self.size is not None:
            data = minibatch(bound, data, indices)
        return data if self.augment is None else augmented(bound, data, self.augment, key)


class Densities:
    """One small compiled program that evaluates any number of positions, block by block."""

    def __init__(self, bound: BoundModel, batching: Batching) -> None:
        self._data = bound.data
        rows = batching.size or bound.num_rows or 1
        self._block = int(np.clip(_MAX_BLOCK_ROWS // max(rows, bound.size), 1, _MAX_BLOCK))
        examples = (
            np.zeros((self._block, bound.size)),
            np.zeros((self._block, batching.size or 0), np.int32),
            np.zeros((self._block, 2), np.uint32),
        )
        self._program = bound.compile(_evaluate, *examples, self._data, batching=batching)

    def __call__(
        self,
        positions: np.ndarray,
        indices: np.ndarray | None = None,
        keys: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log densities (count,) and gradients (count, size) at `positions` (count, size).

        With minibatches or augmentation, each position has its row of `indices`
        (count, batch size) and of `keys` (count, 2).
        """
        count = len(positions)
        indices = np.zeros((count, 0), np.int32) if indices is None else indices
        keys = np.zeros((count, 2), np.uint32) if keys is None else keys
        values, gradients = np.empty(count), np.empty(positions.shape)
        for start in range(0, count, self._block):
            take = padded_indices(start, self._block, count)
            result = self._program(positions[take], indices[take], keys[take], self._data)
            values[take], gradients[take] = np.asarray(result[0]), np.asarray(result[1])
        return values, gradients


def _evaluate(
    bound: BoundModel, positions: Any, indices: Any, keys: Any, data: Any, *, batching: Batching
) -> Any:
    def one(position: Any, rows: Any, key: Any) -> Any:
        return jax.value_and_grad(bound.log_density)(
            position, batching.view(bound, data, rows, key)
        )

    return jax.vmap(one)(positions, indices, keys)
