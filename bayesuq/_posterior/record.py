"""The data of a `Posterior`, without its behaviour."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesuq._analysis.few_rows import few_rows
from bayesuq._analysis.identity import require_unchanged, signature
from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._errors import DataError
from bayesuq._model.bound import BoundModel
from bayesuq._posterior.call_cache import once
from bayesuq._posterior.dimensions import Dimensions, dimensions_of
from bayesuq._posterior.draws import Draws

if TYPE_CHECKING:
    import xarray


@dataclass(frozen=True, kw_only=True, eq=False)
class FitState:
    """All that a fit found. `diagnostics`, `info`, `method` and `seconds` are `Posterior`'s.

    Attributes:
        values: Each latent and deterministic site's draws: `Posterior.draws`.
        settings: The method with its settings, as text.
        bound: `None` if the fit was loaded without its model.
        extras: JSON that the command keeps beside a fit.
        stored: The file's content, if there is no model, to export and save it whole.
        signature: Log densities that identify the model.
        dimensions: The sites' plates and their labels.
    """

    values: dict[str, np.ndarray]
    diagnostics: Diagnostics
    info: dict[str, Any]
    method: str
    seconds: float
    settings: str
    seed: int
    bound: BoundModel | None
    draws: Draws
    latent_sites: tuple[str, ...]
    extras: Mapping[str, Any] = field(default_factory=dict)
    stored: "xarray.DataTree | None" = None
    signature: np.ndarray | None = None
    dimensions: Dimensions = field(default_factory=Dimensions)

    def __post_init__(self) -> None:
        # These are found at once, since a global that the model reads may change at any time.
        if self.signature is None and (bound := self.bound) is not None:
            object.__setattr__(self, "signature", signature(few_rows(bound), self.draws.positions))
            object.__setattr__(self, "dimensions", dimensions_of(bound, self.draws.positions[0]))

    def aimed_at(self, target: str | None) -> "FitState":
        """The same fit, with another observed site as its target, if one is named."""
        return replace(self, bound=self.bound and self.bound.aimed_at(target))

    def unchanged_model(self) -> BoundModel | None:
        """Like `require_model`, but `None` where that refuses."""
        try:
            return self.require_model()
        except DataError:
            return None

    def require_model(self) -> BoundModel:
        """The model, if the fit has one and it still computes what it did."""
        bound = self.bound
        if bound is None:
            raise DataError(
                "This fit was loaded without its model, so it has only draws and diagnostics. "
                "Load it with bq.load(path, model)."
            )
        once("unchanged", (bound,), lambda: require_unchanged(bound))
        return bound
