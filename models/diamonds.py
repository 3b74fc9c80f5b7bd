"""Log prices of diamonds against centred, strongly correlated inputs."""

import numpyro
import numpyro.distributions as dist


def model(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 1).expand([x.shape[1]]).to_event(1))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    with numpyro.plate("diamonds", len(x)):
        numpyro.sample("obs", dist.Normal(intercept + x @ b, sigma), obs=y)
