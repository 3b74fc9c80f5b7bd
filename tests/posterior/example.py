"""The model behind the saved files in `files/`. It must never change."""

import numpy as np
import numpyro
import numpyro.distributions as dist

DATA = {"x": np.linspace(-1, 1, 12), "y": np.linspace(-1, 3, 12) + 0.5 * np.cos(np.arange(12))}
HELD_OUT = {"x": np.linspace(-0.9, 0.9, 20), "y": np.linspace(-1, 3, 20) + np.sin(np.arange(20))}


def model(x, y=None, prior_scale=10.0):
    a = numpyro.sample("line/a", dist.Normal(0, prior_scale))
    b = numpyro.sample("line/b", dist.Normal(0, prior_scale))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    numpyro.deterministic("root", -a / b)
    numpyro.sample("obs", dist.Normal(a + b * x, noise), obs=y)
