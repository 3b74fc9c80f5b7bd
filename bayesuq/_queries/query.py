"""What compiled code receives for a chunk of rows, and the target's site that it makes of it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from bayesuq._analysis.row_traces import RowArguments
from bayesuq._conditioning.forward import NewLatents
from bayesuq._errors import InferenceWarning
from bayesuq._families.arrays import flatten
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site, run_model
from bayesuq._queries.held_statistics import with_training_statistics
from bayesuq._queries.selection import on_rows
from bayesuq._runtime.blocks import padded_indices

ANY_KEY = np.zeros(2, np.uint32)
_ARRAYS = ("value", "distribution", "mask", "scale")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Window:
    """The model on `arguments`, of whose target only some rows may be wanted.

    Attributes:
        indices: The rows wanted, or `None` for all.
        training: The arguments that give the statistics of the rows, if the model computes any.
        redrawn: The latents that each row draws afresh.
        continued: The latents that go on past the training rows, each with its axis.
    """

    target: str = field(metadata={"static": True})
    arguments: Arguments
    indices: Any = None
    training: Arguments | None = None
    redrawn: tuple[str, ...] = field(default=(), metadata={"static": True})
    continued: tuple[tuple[str, int], ...] = field(default=(), metadata={"static": True})

    def sites(
        self, bound: BoundModel, position: Any, member_key: Any = None, row_key: Any = None
    ) -> dict[str, Site]:
        """Every site, on all rows. Without keys, a constant stands in for each draw."""
        continued = dict(self.continued)
        latents = NewLatents(bound, position, member_key, row_key, self.redrawn, continued)
        if self.training is None:
            return run_model(bound.source.function, self.arguments, latents)
        sites: dict[str, Site] = {}

        def flat(arguments: Arguments) -> Any:
            sites.update(run_model(bound.source.function, arguments, latents))
            return flatten({n: [getattr(s, part) for part in _ARRAYS] for n, s in sites.items()})

        parts = with_training_statistics(flat, self.training, self.arguments, continued).rebuild()
        return {
            name: replace(site, **dict(zip(_ARRAYS, parts[name], strict=True)))
            for name, site in sites.items()
        }

    def site(self, bound: BoundModel, position: Any, member_key: Any, row_key: Any) -> Site:
        """The target's site, on the rows wanted."""
        site = self.sites(bound, position, member_key, row_key)[self.target]
        return site if self.indices is None else on_rows(site, self.indices)


@dataclass(frozen=True)
class NewRows:
    """Validated arguments for prediction.

    Attributes:
        shape: The shape of one row's target.
        has_row_latents: Whether the target depends on a latent that each row draws afresh.
        has_new_members: Whether it depends on a plate that grew.
        present: Makes what compiled code receives, from `arguments` and the rows wanted.
        order: Which rows of `arguments` these are, if not all in turn.
        is_joint: Whether all chunks must draw from the same keys, as parts of one path.
        has_paths: Whether rows depend on each other's outcomes, so that a sample is the value of
            the target's site, and not a draw from each row's distribution.
        path_steps: How many steps a path takes to draw, if each outcome is fed back.
        in_blocks: Whether rows depend on each other, but each chunk is drawn on its own.
        repeats_training: Whether these are the training rows, with their latents drawn afresh.
    """

    arguments: Arguments
    rows: RowArguments
    num_rows: int
    shape: tuple[int, ...]
    has_row_latents: bool
    has_new_members: bool
    present: Callable[[Arguments, np.ndarray], Window]
    order: np.ndarray | None = None
    is_joint: bool = False
    has_paths: bool = False
    path_steps: int = 0
    in_blocks: bool = False
    repeats_training: bool = False

    def chunk(self, start: int, size: int) -> Window:
        """`size` rows from `start`; past the end, the last row is repeated."""
        indices = padded_indices(start, size, self.num_rows)
        return self.present(self.arguments, indices if self.order is None else self.order[indices])

    def warn_of_blocks(self, size: int) -> None:
        """To be called if samples were drawn in several chunks of this size."""
        if self.in_blocks:
            warnings.warn(
                f"A Gaussian process is sampled jointly only within blocks of {size} rows. Each "
                "row's distribution is right; for whole curves or sums, predict fewer rows.",
                InferenceWarning,
                stacklevel=3,
            )

    def select(self, indices: np.ndarray) -> "NewRows":
        """These rows alone, for the same compiled code."""
        order = indices if self.order is None else self.order[indices]
        return replace(self, order=order, num_rows=len(order))
