"""Answers on a scale of four, coded from 0, by an ordered logistic regression."""

import numpyro
import numpyro.distributions as dist


def model(x, answer=None, levels=4):
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    cutpoints = numpyro.sample(
        "cutpoints",
        dist.TransformedDistribution(
            dist.Normal(0, 1.5).expand([levels - 1]), dist.transforms.OrderedTransform()
        ),
    )
    with numpyro.plate("people", len(x)):
        numpyro.sample("obs", dist.OrderedLogistic(slope * x, cutpoints), obs=answer)
