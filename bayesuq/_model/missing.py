"""Missing values, as a model runs: NaN in an observed value, and NumPyro's `obs_mask`.

`obs_mask` splits a site `y` into `y_observed`, a latent `y_unobserved` with an element for every
row, and a deterministic `y` that merges them. If nothing reads that, the latent is left out, which
integrates it out exactly. If something does, it stays, and imputes.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to

from bayesuq._families.joint import is_joint
from bayesuq._families.wrappers import unwrap
from bayesuq._jaxpr.tags import tagged

OBSERVED, UNOBSERVED = "_observed", "_unobserved"
LEFT_OUT_TAG = "left out:"


class Imputed(dist.Distribution):
    """`base_dist` where a value is missing. Elsewhere, where it is never read, a standard normal.

    NumPyro gives those elements no density, so they would wander. With `base_dist`'s, they would
    pull on its parameters at the mode.
    """

    pytree_data_fields = ("base_dist", "missing")

    def __init__(self, base_dist: Any, missing: Any) -> None:
        self.base_dist, self.missing = base_dist, missing
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def _idle(self) -> Any:
        bijection = biject_to(self.support)
        normal = dist.Normal().expand(bijection.inverse_shape(self.shape()))
        return dist.TransformedDistribution(normal.to_event(self.event_dim), bijection)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        missing = jnp.reshape(self.missing, jnp.shape(self.missing) + (1,) * self.event_dim)
        own, idle = (each.sample(key, sample_shape) for each in (self.base_dist, self._idle()))
        return jnp.where(missing, own, idle)

    def log_prob(self, value: Any) -> jax.Array:
        return jnp.where(self.missing, self.base_dist.log_prob(value), self._idle().log_prob(value))


@dataclass
class Gaps:
    """Deals with the missing values of one run of a model.

    Attributes:
        sites: The observed sites that hold NaN, and the latents of `obs_mask` that something reads.
    """

    sites: Collection[str]
    _observed: set[str] = field(default_factory=set)
    _left_out: set[str] = field(default_factory=set)

    def placeholder(self, message: Mapping[str, Any]) -> Any:
        """A value for a latent of `obs_mask` that is left out; `None` for any other statement."""
        name, distribution = message["name"], message["fn"]
        if message["value"] is not None:
            self._observed.add(name)
            return None
        if name in self.sites or name.removesuffix(UNOBSERVED) + OBSERVED not in self._observed:
            return None
        if not name.endswith(UNOBSERVED) or unwrap(distribution)[1] is True:
            return None
        self._left_out.add(name)
        value = distribution.support.feasible_like(jnp.zeros(distribution.shape()))
        return tagged(value.astype(int if distribution.is_discrete else float), LEFT_OUT_TAG + name)

    def applied(self, sites: Mapping[str, Any]) -> dict[str, Any]:
        """The sites of the run, as they enter the density."""
        merged = {name.removesuffix(UNOBSERVED) for name in self._left_out}
        result = {}
        for name, site in sites.items():
            if name in self._left_out or (name in merged and site.role == "deterministic"):
                continue
            if name.removesuffix(OBSERVED) in merged:
                name = name.removesuffix(OBSERVED)
            if name in self.sites and site.role == "observed":
                site = without_nan(site)
            elif name in self.sites and name.removesuffix(UNOBSERVED) in sites:
                base, missing = unwrap(site.distribution.mask(site.mask))
                imputed = base if base.is_discrete else Imputed(base, missing)
                site = replace(site, distribution=imputed, mask=True)
            result[name] = site
        return result


def without_nan(site: Any) -> Any:
    """An observed site, masked wherever its value holds NaN."""
    if is_joint(site.distribution) and not site.scanned:
        known = ~jnp.isnan(site.value)
        return replace(site, mask=site.mask & known.any(-1), known=known)
    event = tuple(range(-site.distribution.event_dim, 0))
    return replace(site, mask=site.mask & ~jnp.isnan(site.value).any(event))
