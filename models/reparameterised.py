"""Survivors out of a known number per pond: binomial, and non-centred by NumPyro's `reparam`."""

import numpyro
import numpyro.distributions as dist
from numpyro.infer.reparam import LocScaleReparam


@numpyro.handlers.reparam(config={"frailty": LocScaleReparam(0)})
def model(predators, tadpoles, survivors=None):
    mean = numpyro.sample("mean", dist.Normal(0, 1.5))
    slope = numpyro.sample("slope", dist.Normal(0, 1.5))
    spread = numpyro.sample("spread", dist.Exponential(1.0))
    with numpyro.plate("ponds", len(tadpoles)):
        # One latent per row: a new pond draws its own.
        frailty = numpyro.sample("frailty", dist.Normal(mean, spread))
        logits = frailty + slope * predators
        numpyro.sample("obs", dist.Binomial(tadpoles, logits=logits), obs=survivors)
