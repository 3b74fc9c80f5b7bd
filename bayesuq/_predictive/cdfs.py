"""The CDF of each coordinate of a distribution, as a formula that is finished on the host.

JAX's incomplete beta and gamma functions are slow and rough. So traced code prepares their
arguments, and SciPy applies them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution
from scipy import special

from bayesuq._families.tails import MULTINOMIAL, TRUNCATED, bounds, log_tail
from bayesuq._families.wrappers import core
from bayesuq._predictive.properties import inherits_wrongly

# NumPyro's CDFs of these lose the digits of a tail.
_BY_TAILS = (*TRUNCATED, dist.Cauchy, dist.Laplace, dist.Weibull)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Call:
    function: Callable[..., np.ndarray] = field(metadata={"static": True})
    arguments: tuple[Any, ...]


def finish(formula: Any, index: Any) -> np.ndarray:
    """Evaluate the elements `index` of a formula whose arrays have been computed."""
    if isinstance(formula, _Call):
        with np.errstate(all="ignore"):
            return formula.function(*(finish(part, index) for part in formula.arguments))
    return np.asarray(formula)[index]


def cdf_formula(distribution: Distribution, y: jax.Array) -> Any:
    """P(outcome <= y), elementwise. Raises NotImplementedError if there is no closed form."""
    base = core(distribution)
    if inherits_wrongly(base, "cdf"):
        raise NotImplementedError
    if base.support.is_discrete:
        y = jnp.floor(y)
    formula = _inside_support(base, y)
    low, high = bounds(base)
    if isinstance(low, float) and isinstance(high, float) and high == -low == np.inf:
        return formula
    if not isinstance(formula, _Call):
        return jnp.where(y < low, 0.0, jnp.where(y >= high, 1.0, formula))
    return _call(y, np.where, (y < low) | (y >= high), (y >= high).astype(float), formula)


def _call(y: jax.Array, function: Callable[..., np.ndarray], *arguments: Any) -> _Call:
    return _Call(function, jax.tree.map(lambda array: jnp.broadcast_to(array, y.shape), arguments))


def _inside_support(base: Distribution, y: jax.Array) -> Any:
    author = next(family for family in type(base).__mro__ if "cdf" in vars(family))
    if not author.__module__.startswith("numpyro."):
        return jnp.broadcast_to(base.cdf(y), y.shape)
    match base:
        case dist.Normal():  # NumPyro's takes both an erf and an erfc.
            return jax.lax.erfc((base.loc - y) / (base.scale * 2**0.5)) / 2
        case dist.StudentT():
            return _call(y, special.stdtr, base.df, (y - base.loc) / base.scale)
        case dist.Gamma():
            return _call(y, special.gammainc, base.concentration, base.rate * y)
        case dist.Beta():
            return _call(y, special.betainc, base.concentration1, base.concentration0, y)
        case dist.Kumaraswamy():
            return -jnp.expm1(base.concentration0 * jnp.log1p(-(y**base.concentration1)))
        case dist.Poisson():
            return _call(y, special.gammaincc, y + 1, base.rate)
        case dist.GammaPoisson():
            return _call(y, special.betainc, base.concentration, y + 1, 1 / (1 + 1 / base.rate))
        case dist.GeometricProbs() | dist.GeometricLogits():
            return -jnp.expm1((y + 1) * jnp.log1p(-base.probs))
        case dist.BinomialProbs() | dist.BinomialLogits():
            return _call(y, special.betainc, base.total_count - y, y + 1, 1 - base.probs)
        case dist.ZeroInflatedProbs():
            return _call(y, _weigh, base.gate, 1.0, 1 - base.gate, cdf_formula(base.base_dist, y))
        case dist.HurdleProbs():
            ends = (cdf_formula(base.base_dist, end) for end in (y, jnp.zeros_like(y)))
            return _call(y, _weigh, base.gate, 1.0, 1 - base.gate, _call(y, _between, *ends, 1.0))
        case dist.MixtureSameFamily() | dist.MixtureGeneral():
            return _mixture(base, y)
        case dist.FoldedDistribution():
            ends = (cdf_formula(base.base_dist, end) for end in (y, -y))
            return _call(y, np.subtract, *ends)
        case dist.VonMises():
            return _call(y, _von_mises, y, base.concentration, base.loc)
        case dist.Levy():
            return jax.lax.erfc(jnp.sqrt(base.scale / (y - base.loc) / 2))
        case _ if isinstance(base, _BY_TAILS):
            return jnp.broadcast_to(jnp.exp(log_tail(base, y, False)), y.shape)
        case dist.TransformedDistribution():
            return _transformed(base, y)
    if base.event_shape:
        return cdf_formula(_marginals(base), y)
    return jnp.broadcast_to(base.cdf(y), y.shape)


def _weigh(*pairs: np.ndarray) -> Any:
    return sum(weight * value for weight, value in zip(pairs[::2], pairs[1::2], strict=True))


def _between(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (value - low) / (high - low)


def _mixture(base: Distribution, y: jax.Array) -> _Call:
    weights, size, axis = base.mixing_distribution.probs, base.mixture_size, base.mixture_dim
    if isinstance(base, dist.MixtureGeneral):
        parts = [cdf_formula(part, y) for part in base.component_distributions]
    else:
        stacked = cdf_formula(base.component_distribution, jnp.stack([y] * size, axis))
        parts = [
            jax.tree.map(lambda array, k=k: jnp.take(array, k, axis), stacked) for k in range(size)
        ]
    event = (None,) * base.event_dim
    pairs = [(weights[..., k, *event], part) for k, part in enumerate(parts)]
    return _call(y, _weigh, *(item for pair in pairs for item in pair))


def _von_mises(y: np.ndarray, concentration: np.ndarray, loc: np.ndarray) -> np.ndarray:
    from scipy.stats import vonmises

    # SciPy's goes on rising round the circle, and NumPyro's outcomes start at -pi.
    return vonmises.cdf(y, concentration, loc) - vonmises.cdf(-np.pi, concentration, loc)


def _transformed(base: Distribution, y: jax.Array) -> Any:
    if any(transform.domain.event_dim for transform in base.transforms):
        raise NotImplementedError
    sign: Any = 1
    for transform in reversed(base.transforms):
        sign, y = sign * transform.sign, transform.inv(y)
    formula = cdf_formula(base.base_dist, y)
    if isinstance(formula, _Call):
        return _call(y, _weigh, sign < 0, 1.0, sign, formula)
    return jnp.where(sign < 0, 1 - formula, formula)


def _marginals(base: Distribution) -> Distribution:
    match base:
        case dist.MultivariateNormal() | dist.LowRankMultivariateNormal():
            return dist.Normal(base.mean, jnp.sqrt(base.variance))
        case dist.MultivariateStudentT():
            scale = jnp.linalg.norm(base.scale_tril, axis=-1)
            return dist.StudentT(jnp.expand_dims(base.df, -1), base.loc, scale)
        case dist.Dirichlet():
            total = jnp.sum(base.concentration, axis=-1, keepdims=True)
            return dist.Beta(base.concentration, total - base.concentration)
        case _ if isinstance(base, MULTINOMIAL):
            return dist.BinomialProbs(base.probs, jnp.expand_dims(base.total_count, -1))
    raise NotImplementedError
