"""Whether households in Bangladesh switched wells (Gelman and Hill 2007), on unscaled inputs."""

import numpyro
import numpyro.distributions as dist


def model(x, switched=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("households", len(x)):
        numpyro.sample("obs", dist.Bernoulli(logits=alpha + x @ beta), obs=switched)
