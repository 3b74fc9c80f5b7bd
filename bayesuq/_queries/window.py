"""What compiled code receives for a chunk of rows, and the target's site that it makes of it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.findings import Finding
from bayesuq._conditioning.forward import Forward
from bayesuq._families.arrays import flatten
from bayesuq._jaxpr.graph import Misaligned
from bayesuq._jaxpr.held_statistics import with_constants, with_statistics_of
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._queries.selection import at_places, on_rows

ANY_KEY = np.zeros(2, np.uint32)
_ARRAYS = ("value", "distribution", "mask", "scale", "known")
_CHANGING = Finding(
    "rows",
    "the model computes a statistic of its rows, and its operations change with their number",
    remedy="Compute the statistic outside the model, and pass it in",
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Window:
    """The model on `arguments`, of whose target only some rows may be wanted.

    Attributes:
        wanted: The target's rows, (rows,), or `None` for all. If the model rearranges them, they
            are (rows, targets, ...) places in each target's flat value, or -1 if it has none.
        statistics_from: The arguments that give the statistics of the rows, if it computes any.
        latents: Which latent values are drawn.
        conditional: What makes the target's site, where rows depend on other rows' outcomes.
        same_size: The number of rows, if `statistics_from` has as many.
    """

    targets: tuple[str, ...] = field(metadata={"static": True})
    arguments: Arguments
    wanted: Any = None
    statistics_from: Arguments | None = None
    latents: Forward = field(default_factory=Forward)
    conditional: Any = None
    same_size: int = field(default=0, metadata={"static": True})

    @property
    def target(self) -> str:
        return self.targets[0]

    def sites(
        self,
        bound: BoundModel,
        position: Any,
        member_key: Any = None,
        row_key: Any = None,
        constants: Callable[[Any], Any] | None = None,
    ) -> dict[str, Site]:
        """Every site, on all rows. Without keys, a constant stands in for each draw.

        `constants` gives an array in place of each that the model holds, or `None` to keep it.
        """
        blocks = {name: block.read(position) for name, block in bound.layout.items()}
        sites: dict[str, Site] = {}

        def run(arguments: Arguments) -> Any:
            model = bound.source.function
            sites.update(self.latents.sites(model, blocks, arguments, member_key, row_key))
            return sites

        def flat(arguments: Arguments) -> Any:
            parts = {n: [getattr(s, a) for a in _ARRAYS] for n, s in run(arguments).items()}
            return flatten(parts, constants=constants is not None)

        def held(arguments: Arguments) -> Any:
            if self.statistics_from is None:
                return flat(arguments)
            try:
                return with_statistics_of(
                    flat,
                    _typed_like(self.statistics_from, arguments),
                    arguments,
                    dict(self.latents.continued),
                    self.same_size,
                )
            except Misaligned:
                raise _CHANGING.refusal("Cannot predict, since") from None

        if self.statistics_from is None and constants is None:
            return run(self.arguments)
        found = (
            with_constants(held, self.arguments, constants) if constants else held(self.arguments)
        )
        parts = found.rebuild()
        return {
            name: replace(site, **dict(zip(_ARRAYS, parts[name], strict=True)))
            for name, site in sites.items()
        }

    def pick(self, sites: dict[str, Site], wanted: Any = None) -> Site:
        """The target, row by row, on the rows `wanted`; by default the window's, or all."""
        wanted = self.wanted if wanted is None else wanted
        if np.ndim(wanted) > 1:
            return at_places([sites[name] for name in self.targets], wanted)
        site = sites[self.target]
        return on_rows(site, jnp.arange(len(site.value)) if wanted is None else wanted)

    def site(
        self, bound: BoundModel, position: Any, member_key: Any = ANY_KEY, row_key: Any = ANY_KEY
    ) -> Site:
        """The target on the rows wanted. Where they depend on each other, its value is a path."""
        if self.conditional is not None:
            return self.conditional.site(self, bound, position, member_key, row_key)
        sites = self.sites(bound, position, member_key, row_key)
        return sites[self.target] if self.wanted is None else self.pick(sites)


def _typed_like(training: Arguments, arguments: Arguments) -> Arguments:
    """Whole numbers in the fit may be fractions now, and the two traces must line up."""
    floats = [n for n, a in arguments.arrays.items() if jnp.issubdtype(a.dtype, jnp.floating)]
    return training.updated({n: training.arrays[n].astype(float) for n in floats})
