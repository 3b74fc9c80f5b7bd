"""Fixed random changes to a model whose optimum is then a draw from (nearly) its posterior.

Every change gives the gradient the covariance that the Fisher information of that site has, so
the optimum has the covariance of the posterior where the posterior is Gaussian.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from bayesuq._families.wrappers import core
from bayesuq._model.bound import BoundModel
from bayesuq._seeds import generator

Kind = Literal["gaussian", "shift", "tilt", "weight"]

_LOCATION_SCALE = (dist.Cauchy, dist.Gumbel, dist.Laplace, dist.Logistic, dist.StudentT)


class Noise(NamedTuple):
    """One member's perturbation. Sites are keyed by name.

    Attributes:
        residuals: Standard noise for a Gaussian site's standardised residuals.
        spreads: Noise for its log scales.
        shifts: A standard draw by which another location-scale prior is moved.
        weights: Random weights, less one, for the log likelihoods of other observed sites.
        tilt: (size,) the slope that moves the other priors' optimum to a prior draw.
    """

    residuals: dict[str, Any]
    spreads: dict[str, Any]
    shifts: dict[str, Any]
    weights: dict[str, Any]
    tilt: Any

    def of_rows(self, sites: tuple[str, ...], indices: jax.Array) -> "Noise":
        """The noise of a minibatch of the rows of `sites`."""
        by_site = [
            {name: draw[indices] if name in sites else draw for name, draw in part.items()}
            for part in (self.residuals, self.spreads, self.shifts, self.weights)
        ]
        return Noise(by_site[0], by_site[1], by_site[2], by_site[3], self.tilt)


def location_scale(site: Any) -> dist.Distribution | None:
    """A site's distribution, if it is elementwise with a location and a scale."""
    family = core(site.distribution)
    return family if {"loc", "scale"} <= set(vars(family)) else None


def _kind(bound: BoundModel, name: str, site: Any) -> Kind | None:
    if site.role not in ("latent", "observed") or name in bound.structure.unsampleable:
        return None
    family = core(site.distribution)
    if isinstance(family, dist.Normal | dist.MultivariateNormal):
        return "gaussian"
    if site.role == "observed":
        return "weight"
    if isinstance(family, _LOCATION_SCALE):
        return "shift"
    return None if bound.structure.sites[name].parents else "tilt"


def _standardise(site: Any) -> tuple[jax.Array, jax.Array]:
    """The residuals in units of the scale, and the log scale, shaped like the value."""
    family = core(site.distribution)
    shape = jnp.shape(site.log_prob) + site.distribution.event_shape
    residuals = jnp.broadcast_to(site.value - family.loc, shape)
    if not isinstance(family, dist.MultivariateNormal):
        return residuals / family.scale, jnp.broadcast_to(jnp.log(family.scale), shape)
    solve = jnp.vectorize(
        lambda root, vector: solve_triangular(root, vector, lower=True), signature="(k,k),(k)->(k)"
    )
    scales = jnp.diagonal(family.scale_tril, axis1=-2, axis2=-1)
    return solve(family.scale_tril, residuals), jnp.broadcast_to(jnp.log(scales), shape)


def _weights(site: Any) -> jax.Array:
    """The site's weights, with axes added to broadcast against its value."""
    weights = jnp.broadcast_to(site.weight, jnp.shape(site.log_prob))
    return weights.reshape(weights.shape + (1,) * site.distribution.event_dim)


def perturbation(bound: BoundModel, position: jax.Array, data: Any, noise: Noise) -> jax.Array:
    """What `noise` adds to the log density."""
    sites = bound.sites(position, data)
    total = noise.tilt @ position
    for name, draw in noise.residuals.items():
        weights = _weights(sites[name])
        residuals, log_scales = _standardise(sites[name])
        # Expanding -(residual - draw)^2 / 2 leaves this product. Added in units of the current
        # scale, it cannot inflate a learnt scale, whose other half of the information is `spreads`.
        terms = draw * residuals + noise.spreads[name] * log_scales
        total += jnp.sum(jnp.where(weights > 0, weights * terms, 0))
    for name, draw in noise.shifts.items():
        site, family = sites[name], core(sites[name].distribution)
        moved = family.log_prob(site.value - family.scale * draw)
        total += jnp.sum(_weights(site) * moved) - jnp.sum(site.log_prob)
    for name, draw in noise.weights.items():
        total += jnp.sum(draw * sites[name].log_prob)
    return total


def _read_prior_draw(bound: BoundModel, position: jax.Array, data: Any) -> dict[str, Any]:
    """What the host needs to know of each site to perturb it, by kind."""
    found: dict[str, Any] = {"anchors": {}, "gaussian": {}, "shift": {}, "weight": {}}
    sites = bound.sites(position, data)
    kinds = {name: _kind(bound, name, site) for name, site in sites.items()}
    for name, site in sites.items():
        if kinds[name] == "gaussian":
            residuals = _standardise(site)[0]
            found["gaussian"][name] = jnp.broadcast_to(_weights(site), residuals.shape)
            if site.role == "latent":
                found["anchors"][name] = residuals
        elif kinds[name] == "shift":
            found["shift"][name] = _standardise(site)[0]
        elif kinds[name] == "weight":
            found["weight"][name] = jnp.broadcast_to(site.weight, jnp.shape(site.log_prob))

    def tilted_prior(point: jax.Array) -> jax.Array:
        total = jnp.zeros((), point.dtype)
        for name, site in bound.sites(point, data).items():
            if kinds[name] == "tilt":
                total += jnp.sum(site.log_prob) + jnp.sum(site.log_jacobian)
        return total

    found["tilt"] = -jax.grad(tilted_prior)(position)
    found["anchored"] = {name: () for name in bound.layout if kinds[name]}
    return found


def draw_noise(
    bound: BoundModel, prior_draws: np.ndarray, keys: np.ndarray
) -> tuple[Noise, list[str]]:
    """Perturbations anchored to `prior_draws` (members, size), and the sites left unanchored."""
    program = bound.compile(_read_prior_draw, prior_draws[0], bound.data, quick=True)
    members = []
    for position, key in zip(prior_draws, keys, strict=True):
        found, random = program.numpy(position, bound.data), generator(key)

        def relative_counts(
            weights: np.ndarray, random: np.random.Generator = random
        ) -> np.ndarray:
            # A row of weight w stands for w rows, whose exponential weights sum to a gamma variate.
            return random.gamma(weights) / np.where(weights > 0, weights, 1) - 1

        residuals, spreads = {}, {}
        for name, weights in found["gaussian"].items():
            fresh = random.standard_normal(weights.shape)
            # A vague hyperprior can draw a scale of zero, from which no residual can be read.
            anchor = found["anchors"].get(name, fresh)
            draw = np.where(np.abs(anchor) < 10, anchor, fresh)
            residuals[name] = draw / np.sqrt(np.where(weights > 0, weights, 1))
            spreads[name] = -relative_counts(weights)
        members.append(
            Noise(
                residuals,
                spreads,
                found["shift"],
                {name: relative_counts(weights) for name, weights in found["weight"].items()},
                found["tilt"],
            )
        )
    stacked = jax.tree.map(
        lambda *leaves: np.nan_to_num(np.array(leaves, bound.dtype), posinf=0, neginf=0), *members
    )
    return stacked, [name for name in bound.layout if name not in found["anchored"]]
