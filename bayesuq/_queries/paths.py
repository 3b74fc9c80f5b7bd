"""A series run on past its training rows, with each drawn outcome fed back to the rows after it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.untraced import marked_places, markers
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._queries.window import Window

# What a series may go through before its site, besides a shift and a scale; and the way back.
_TRANSFORMS: dict[str, tuple[Callable[..., Any], ...]] = {
    "identity": (np.positive, jnp.positive, jnp.positive),
    "log": (np.log, jnp.log, jnp.exp),
    "log1p": (np.log1p, jnp.log1p, jnp.expm1),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Feedback:
    """How to write drawn outcomes where later rows read them.

    If NumPy or pandas reads the argument, its new rows hold `markers`, and whichever constants of
    the program hold those, or their transform, are replaced.

    Attributes:
        new: What `Window.wanted` is for all the new rows.
        num_after: How many rows of the argument follow those, and are never read.
    """

    argument: str = field(metadata={"static": True})
    transform: str = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    shift: Any
    scale: Any
    new: Any
    num_after: Any = 0
    # A recursion over single numbers is slow, unless many run side by side.
    paths_at_once: ClassVar[int] = 32

    @classmethod
    def find(
        cls, name: str, argument: np.ndarray, value: np.ndarray, new: np.ndarray
    ) -> Self | None:
        """The way back from a site's `value` to the last rows of its argument, if one is known."""
        argument, shape = argument[len(argument) - len(value) :], (len(new), *value.shape[1:])
        if argument.shape != value.shape:
            return None
        if np.array_equal(argument := argument.astype(float), value, equal_nan=True):
            return cls(name, "identity", shape, 0.0, 1.0, new)
        known = ~np.isnan(argument)
        for transform, (forward, *_) in _TRANSFORMS.items():
            with np.errstate(all="ignore"):
                inner = forward(argument[known])
            if np.isfinite(inner).all() and len(np.unique(inner)) > 2:
                shift, scale = np.polynomial.Polynomial.fit(inner, value[known], 1).convert().coef
                if np.allclose(shift + scale * inner, value[known], 0, 1e-9 * np.ptp(value[known])):
                    return cls(name, transform, shape, float(shift), float(scale), new)
        return None

    def as_argument(self, value: Any) -> Any:
        """What the argument must hold for its site to observe `value`."""
        return _TRANSFORMS[self.transform][2]((value - self.shift) / self.scale)

    def site(self, window: Window, bound: BoundModel, position: Any, *keys: Any) -> Site:
        return window.pick(self.sites(window, bound, position, *keys))

    def sites(
        self, window: Window, bound: BoundModel, position: Any, *keys: Any
    ) -> dict[str, Site]:
        """Draw all new rows again and again with the same noise, each from the last round's past.

        Round k settles row k for good, so this ends at a path drawn step by step, whatever way
        the model has of looking back: a `scan`, slices, or a convolution.
        """

        def draw(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            rounds, _, future = state
            sites = self.sites_given(future, window, bound, position, *keys)
            value = window.pick(sites, self.new - self.num_after).outcome[0].sample(keys[1])
            drawn = self.as_argument(value)
            return rounds + 1, (drawn != future).any(), drawn.astype(future.dtype)

        start = (0, True, jnp.ones(self.shape))
        future = jax.lax.while_loop(lambda s: s[1] & (s[0] < len(self.new)), draw, start)[2]
        return self.sites_given(future, window, bound, position, *keys)

    def sites_given(
        self, future: Any, window: Window, bound: BoundModel, position: Any, *keys: Any
    ) -> dict[str, Site]:
        """The model's sites with this `future`, (new rows, ...), in the argument's units."""
        if self.argument in window.arguments.arrays:
            series = jnp.asarray(window.arguments.arrays[self.argument])
            rows = len(series) - self.num_after - len(self.new) + jnp.arange(len(self.new))
            values = {self.argument: series.at[rows].set(future.astype(series.dtype))}
            return replace(window, arguments=window.arguments.updated(values)).sites(
                bound, position, *keys
            )

        def in_place_of(constant: np.ndarray) -> Any:
            found = None
            for on_host, traced, _ in _TRANSFORMS.values() if constant.dtype.kind in "if" else ():
                if ((places := marked_places(constant, on_host(markers(self.shape)))) >= 0).any():
                    values = traced(future).ravel()[places].astype(constant.dtype)
                    found = jnp.where(places >= 0, values, constant if found is None else found)
            return found

        return window.sites(bound, position, keys[0], keys[1], in_place_of)
