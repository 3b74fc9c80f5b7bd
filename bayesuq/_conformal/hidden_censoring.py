"""Censoring that a model writes as a mask and another term, and so gives no bounds for."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._families.censoring import is_missing
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._posterior.posterior import Posterior, fit_state


def refuse_hidden_censoring(posterior: Any, y: np.ndarray, name: str) -> None:
    """Leaving out the masked rows of `y` would bias `name`, if their values are why they are."""
    if not (isinstance(posterior, Posterior) and is_missing(y).any()):
        return
    state = fit_state(posterior)
    if site := _censoring_site(state.require_model(), state.draws.positions[0]):
        raise UnsupportedModelError(
            f"Site {site!r} scores the rows that the target's mask leaves out, as in censoring. "
            f"Without their bounds {name} would be biased. Write the likelihood with "
            "dist.RightCensoredDistribution, or its left or interval form. If those rows are not "
            "censored, leave them out of the data."
        )


def _censoring_site(bound: BoundModel, position: np.ndarray) -> str | None:
    """A term on the target's parameters that reads its value or mask, or fills in for it."""
    sites, target = bound.structure.sites, bound.structure.sites[bound.target]
    own = names(target.value_from | target.mask_from, "argument")
    inputs = (position.astype(bound.dtype), bound.data)
    scored = bound.compile(_scored_rows, *inputs, quick=True).numpy(*inputs)
    for name, site in sites.items():
        if site.role in ("factor", "observed") and site.parents & target.parents:
            reads = site.role == "factor" and own & names(site.distribution_from, "argument")
            fills = name in scored and scored[name].any()
            if reads or (fills and not (scored[name] & scored[bound.target]).any()):
                return name
    return None


def _scored_rows(bound: BoundModel, position: Any, data: Batch) -> dict[str, Any]:
    return {
        name: jnp.any(site.log_prob.reshape(bound.num_rows, -1) != 0, axis=1)
        for name, site in bound.sites(position, data).items()
        if site.role in ("factor", "observed") and site.log_prob.shape[:1] == (bound.num_rows,)
    }
