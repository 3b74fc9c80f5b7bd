"""A regression network as people first write one: 50 ReLU units, fixed priors, constant noise."""

import jax
import numpyro
import numpyro.distributions as dist


def weights(name, *shape):
    return numpyro.sample(name, dist.Normal(0, 1).expand(shape))


def model(x, y=None):
    hidden = jax.nn.relu(x @ weights("w1", x.shape[1], 50) + weights("b1", 50))
    mean = hidden @ weights("w2", 50) / 50**0.5 + weights("b2")
    numpyro.sample("obs", dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal(1))), obs=y)
