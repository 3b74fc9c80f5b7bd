"""A row's class whose prior is masked, and which other terms of that row describe instead.

That is how a discrete input is imputed: a factor scores the class, and rules out all but the
recorded one. A new row's class is then drawn given those terms.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.trials import trial
from bayesuq._conditioning.forward import RowClass
from bayesuq._errors import DataError
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._queries.window import Window


def row_class(bound: BoundModel) -> RowClass | None:
    """It is found only if its terms read nothing else that is unknown in a new row."""
    structure, rows = bound.structure, rows_of(bound)
    own = dict(rows.latents).keys()
    masked = [name for name in structure.discrete if name in own and structure.sites[name].masked]
    if not rows.is_proved or len(masked) != 1:
        return None
    site, target = masked[0], structure.sites[rows.target]
    terms = tuple(
        name
        for name in rows.sites
        if name != rows.target and name not in bound.layout and site in structure.latents_read(name)
    )
    factors = [name for name in terms if structure.sites[name].is_factor]
    found = RowClass(site, terms, structure.sites[site].values or (0, 0))
    is_by_row = all(
        name in rows.causes
        and structure.sites[name].batch_shape == (rows.size,)
        and structure.latents_read(name) & own <= {site}
        for name in (site, *terms)
    )
    # A factor that reads the target's other parameters may be its truncation.
    is_about_class = all(structure.latents_read(n) & target.parents == {site} for n in factors)
    reads_target = class_inputs(bound, found) & structure.observed_arguments(rows.targets)
    return found if factors and is_by_row and is_about_class and not reads_target else None


def class_inputs(bound: BoundModel, found: RowClass | None) -> frozenset[str]:
    """The per-row arguments that its terms read."""
    flows = [rows_of(bound).sites[name] for name in (found.terms if found else ())]
    return frozenset().union(*(names(flow.origins, "argument") for flow in flows))


def _is_possible(bound: BoundModel, position: Any, window: Window) -> Any:
    plain = replace(window.latents, row_class=None)
    found = window.latents.row_class
    assert found is not None

    def sites(value: Any) -> Any:
        latents = replace(plain, fixed={found.site: value})
        return replace(window, latents=latents).sites(bound, position)

    return jnp.isfinite(found.log_weights(sites).max(axis=0))


def require_possible_class(bound: BoundModel, window: Window) -> None:
    if (found := window.latents.row_class) is None:
        return
    if len(bad := np.flatnonzero(~trial(bound, _is_possible, window).any(axis=-1))):
        raise DataError(
            f"In row {bad[0]} (counting from 0) the model rules out every value of {found.site!r}. "
            f"Check that row of {', '.join(map(repr, sorted(class_inputs(bound, found))))}."
        )
