import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms

from bayesuq._errors import UnsupportedModelError
from bayesuq._families.linearisation import free_parameters

FAMILIES = [
    lambda t: dist.Normal(t, jnp.exp(t)).expand((2, 3)).to_event(1).mask(np.array([True, False])),
    lambda t: dist.StudentT(4.0, t, jnp.exp(t)),
    lambda t: dist.Bernoulli(jax.nn.sigmoid(t)),
    lambda t: dist.Categorical(jax.nn.softmax(t[:, None] * jnp.arange(3.0))),
    lambda t: dist.OrderedLogistic(t, jnp.array([-1.0, 1.0])),
    lambda t: dist.Binomial(jnp.array([3.0, 4.0, 5.0]), logits=t),
    lambda t: dist.NegativeBinomial2(jnp.exp(t), 2.0),
    lambda t: dist.ZeroInflatedPoisson(jax.nn.sigmoid(t), jnp.exp(t)),
    lambda t: dist.LogNormal(t, 0.5),
    lambda t: dist.TruncatedNormal(t, 1.0, low=0.0),
    lambda t: dist.MultivariateNormal(t, jnp.eye(3) + 0.5),
    lambda t: dist.MixtureSameFamily(dist.Categorical(logits=t), dist.Normal(t, 1.0)),
    lambda t: dist.TransformedDistribution(
        dist.Logistic(), [transforms.AffineTransform(t, -jnp.exp(t)), transforms.ExpTransform()]
    ),
]


@pytest.mark.long
def test_linearising_is_exact_where_the_unconstrained_parameters_are_linear():
    def both(anchor, position):
        pairs = []
        for family in FAMILIES:
            free, slope, rebuild = jax.jvp(
                lambda t, family=family: _split(family(t)),
                (anchor,),
                (position - anchor,),
                has_aux=True,
            )
            linear, exact = rebuild(jax.tree.map(jnp.add, free, slope)), family(position)
            assert type(linear) is type(exact)
            y = jnp.ones(exact.shape(), int if exact.support.is_discrete else float)
            pairs.append((linear.log_prob(y), exact.log_prob(y)))
        return pairs

    with jax.enable_x64():
        pairs = jax.jit(both)(np.array([0.1, -0.4, 0.9]), np.array([1.5, 0.3, -2.0]))
    for linear, exact in pairs:
        np.testing.assert_allclose(linear, exact, rtol=1e-9)


def _split(distribution):
    free, rebuild = free_parameters(distribution)
    return free, jax.tree_util.Partial(rebuild)


@pytest.mark.parametrize("family", [dist.BernoulliProbs, dist.Poisson])
def test_saturated_parameters_stay_finite(family):
    def slopes(value):
        return jax.jvp(lambda value: free_parameters(family(value))[0], (value,), (value,))

    assert np.isfinite(jax.tree.leaves(jax.jit(slopes)(np.array([0.0, 1.0])))).all()


def test_a_class_that_hides_its_arguments_is_refused():
    class Shifted(dist.Normal):
        def __init__(self, shift):
            super().__init__(shift + 1.0, 1.0)

    with pytest.raises(UnsupportedModelError, match="shift"):
        free_parameters(Shifted(0.0))
