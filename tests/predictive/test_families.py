"""Each likelihood's mixture over three draws, against SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms
from scipy import stats
from scipy.special import expit

from bayesuq._errors import InferenceError, UnsupportedModelError

X = np.array([-1.0, -0.2, 0.3, 1.1, 2.0])
TOTALS = np.array([1, 5, 12, 40, 3])
DRAWS = np.array([0.2, 0.5, 1.0])
LEVELS = np.array([0.001, 0.05, 0.5, 0.93])


class Mix:
    """A weighted mixture of SciPy's frozen distributions."""

    def __init__(self, parts, weights=None):
        self.pairs = list(zip(weights or [1 / len(parts)] * len(parts), parts, strict=True))

    def __getattr__(self, name):
        return lambda *y: sum(weight * getattr(part, name)(*y) for weight, part in self.pairs)

    def var(self):
        return sum(w * (part.var() + (part.mean() - self.mean()) ** 2) for w, part in self.pairs)


class OwnLogistic(dist.Distribution):
    """Declares no parameters, CDF or moments."""

    support = constraints.real

    def __init__(self, centre):
        self.centre = centre
        super().__init__(jnp.shape(centre))

    def log_prob(self, value):
        return jax.scipy.stats.logistic.logpdf(value, self.centre)

    def sample(self, key, sample_shape=()):
        return self.centre + jax.random.logistic(key, sample_shape + self.batch_shape)


class ShiftedPoisson(dist.Poisson):
    """Inherits a CDF, moments and a sampler that are all wrong for it."""

    def log_prob(self, value):
        return jax.scipy.stats.poisson.logpmf(value - 1, self.rate)


def shifted_exp(m):
    chain = [transforms.ExpTransform(), transforms.AffineTransform(-2.0, 3.0)]
    return dist.TransformedDistribution(dist.Normal(m, 0.5), chain)


def two_normals(m):
    parts = dist.Normal(jnp.stack([m, m + 30], -1), np.array([1.0, 0.1]))
    return dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), parts)


def case(name, ours, theirs, *, slow=False):
    return pytest.param(ours, theirs, id=name, marks=[pytest.mark.slow] * slow)


CASES = [
    case("normal", lambda m, n: dist.Normal(m, 0.01), lambda m: stats.norm(m, 0.01)),
    case("student", lambda m, n: dist.StudentT(5.0, m, 2.0), lambda m: stats.t(5, m, 2)),
    case(
        "log-normal",
        lambda m, n: dist.LogNormal(m, 0.7),
        lambda m: stats.lognorm(0.7, scale=np.exp(m)),
        slow=True,
    ),
    case(
        "gamma",
        lambda m, n: dist.Gamma(0.05, jnp.exp(m)),
        lambda m: stats.gamma(0.05, scale=np.exp(-m)),
    ),
    case(
        "beta",
        lambda m, n: dist.BetaProportion(jax.nn.sigmoid(m), 9.0),
        lambda m: stats.beta(9 * expit(m), 9 * expit(-m)),
        slow=True,
    ),
    case(
        "far-truncated",
        lambda m, n: dist.TruncatedNormal(m - 9, 1.0, low=0.0),
        lambda m: stats.truncnorm(9 - m, np.inf, m - 9),
    ),
    case(
        "folded",
        lambda m, n: dist.FoldedDistribution(dist.Normal(m, 1.0)),
        lambda m: stats.foldnorm(abs(m)),
        slow=True,
    ),
    case(
        "truncated-student",
        lambda m, n: dist.LeftTruncatedDistribution(dist.StudentT(5.0, m), 3.0),
        lambda m: StudentTail(a=0)(3 - m, loc=3),
        slow=True,
    ),
    case(
        "inverse-gamma",
        lambda m, n: dist.InverseGamma(6.0, jnp.exp(m)),
        lambda m: stats.invgamma(6, scale=np.exp(m)),
        slow=True,
    ),
    case(
        "transformed", lambda m, n: shifted_exp(m), lambda m: stats.lognorm(0.5, -2, 3 * np.exp(m))
    ),
    case(
        "mixture",
        lambda m, n: two_normals(m),
        lambda m: Mix([stats.norm(m), stats.norm(m + 30, 0.1)], [0.3, 0.7]),
    ),
    case(
        "general-mixture",
        lambda m, n: dist.MixtureGeneral(
            dist.Categorical(np.array([0.3, 0.7])), [dist.Normal(m), dist.StudentT(6.0, 0.0, 3.0)]
        ),
        lambda m: Mix([stats.norm(m), stats.t(6, 0 * m, 3)], [0.3, 0.7]),
        slow=True,
    ),
    case(
        "binomial", lambda m, n: dist.Binomial(n, logits=m), lambda m: stats.binom(TOTALS, expit(m))
    ),
    case(
        "large-poisson",
        lambda m, n: dist.Poisson(jnp.exp(8 * m)),
        lambda m: stats.poisson(np.exp(8 * m)),
    ),
    case(
        "negative-binomial",
        lambda m, n: dist.NegativeBinomial2(jnp.exp(5 * m), 1.5),
        lambda m: stats.nbinom(1.5, 1.5 / (1.5 + np.exp(5 * m))),
    ),
    case(
        "zero-inflated",
        lambda m, n: dist.ZeroInflatedPoisson(0.3, jnp.exp(m + 1)),
        lambda m: Mix([stats.poisson(0), stats.poisson(np.exp(m + 1))], [0.3, 0.7]),
    ),
    case(
        "geometric",
        lambda m, n: dist.Geometric(logits=m),
        lambda m: stats.geom(expit(m), loc=-1),
        slow=True,
    ),
    case(
        "beta-binomial",
        lambda m, n: dist.BetaBinomial(jnp.exp(m), 2.0, n),
        lambda m: stats.betabinom(TOTALS, np.exp(m), 2),
        slow=True,
    ),
    case(
        "own-count", lambda m, n: ShiftedPoisson(jnp.exp(m)), lambda m: stats.poisson(np.exp(m), 1)
    ),
]


class StudentTail(stats.rv_continuous):
    """How far Student's t with 5 degrees of freedom lies beyond `cut`, given that it does."""

    def _pdf(self, y, cut):
        return stats.t.pdf(y + cut, 5) / stats.t.sf(cut, 5)

    def _cdf(self, y, cut):
        return 1 - stats.t.sf(y + cut, 5) / stats.t.sf(cut, 5)

    def _stats(self, cut):
        first = (5 + cut**2) / 4 * stats.t.pdf(cut, 5) / stats.t.sf(cut, 5)
        second = (5 + 4 * cut * first) / 3
        return first - cut, second - first**2, None, None


@pytest.fixture
def mixture(predict):
    def build(family, y):
        def model(x, n, y=None):
            slope = numpyro.sample("slope", dist.Normal())
            numpyro.sample("y", family(slope * x, n), obs=y)

        return predict(model, {"x": X, "n": TOTALS, "y": y}, DRAWS)

    return build


@pytest.mark.parametrize(("ours", "theirs"), CASES)
def test_against_scipy(mixture, ours, theirs):
    parts = [theirs(slope * X) for slope in DRAWS]
    truth = Mix(parts)
    first = parts[1].pairs[1][1] if isinstance(parts[1], Mix) else parts[1]
    counts = isinstance(first.dist, stats.rv_discrete)
    y = first.ppf(0.6).astype(int if counts else float)
    predictive = mixture(ours, y)

    assert predictive.kind == ("count" if counts else "continuous")
    density = truth.pmf(y) if counts else truth.pdf(y)
    np.testing.assert_allclose(predictive.log_prob(y), np.log(density), atol=1e-6)
    for point in (y, y - 1.5, y + 0.5, -1e3, np.inf):
        np.testing.assert_allclose(predictive.cdf(point), truth.cdf(point), atol=1e-7)
    np.testing.assert_allclose(predictive.means, [part.mean() for part in parts], rtol=1e-4)
    np.testing.assert_allclose(predictive.std**2, truth.var(), rtol=1e-4)
    noise = np.mean([part.var() for part in parts], axis=0)
    np.testing.assert_allclose(predictive.aleatoric_variance, noise, rtol=1e-4)

    for level, quantile in zip(LEVELS, predictive.quantile(LEVELS), strict=True):
        if counts:
            assert (truth.cdf(quantile - 1) < level).all()
            assert (truth.cdf(quantile) >= level).all()
        else:
            np.testing.assert_allclose(truth.cdf(quantile), level, rtol=1e-6)

    samples = predictive.sample(1200, seed=1)
    assert samples.dtype.kind == ("i" if counts else "f")
    jitter = np.random.default_rng(0).random(samples.shape)
    pit = truth.cdf(samples) - (jitter * truth.pmf(samples) if counts else 0)
    assert stats.kstest(pit.ravel(), "uniform").pvalue > 1e-4


@pytest.mark.slow
def test_a_class_with_only_a_density_and_a_sampler(mixture):
    predictive = mixture(lambda m, n: OwnLogistic(m), X)
    truth = Mix([stats.logistic(slope * X) for slope in DRAWS])
    np.testing.assert_allclose(predictive.log_prob(X), np.log(truth.pdf(X)))
    np.testing.assert_allclose(predictive.std**2, truth.var(), rtol=1e-4)
    # Four standard errors of 32,768 samples.
    np.testing.assert_allclose(predictive.cdf(X), truth.cdf(X), atol=0.011)
    np.testing.assert_allclose(truth.cdf(predictive.quantile(0.9)), 0.9, atol=0.007)


def test_a_changed_density_does_not_borrow_its_parents_quantiles(mixture):
    class Wider(dist.Normal):
        def log_prob(self, value):
            return dist.Normal(self.loc, 3 * self.scale).log_prob(value)

    with pytest.raises(UnsupportedModelError, match="Wider"):
        mixture(lambda m, n: Wider(m), X).region(0.9)


def test_an_atom_at_zero_lies_inside_the_interval(mixture):
    predictive = mixture(lambda m, n: dist.HurdleLogNormal(0.3, m, 1.0), np.ones(5))
    truth = Mix([stats.lognorm(1, scale=np.exp(slope * X)) for slope in DRAWS])
    region = predictive.region(0.9)
    assert (region.lower == 0).all()
    np.testing.assert_allclose(0.3 + 0.7 * truth.cdf(region.upper), 0.95)


def log_student(m, n):
    return dist.TransformedDistribution(dist.StudentT(5.0, m, 0.2), transforms.ExpTransform())


@pytest.mark.parametrize(
    ("family", "mean", "std"),
    [
        (lambda m, n: dist.StudentT(1.0, m), np.nan, np.nan),
        (lambda m, n: dist.StudentT(1.5, m), DRAWS.mean() * X, np.inf),
        (log_student, np.inf, np.inf),
    ],
)
def test_moments_that_do_not_exist_are_not_finite(mixture, family, mean, std):
    predictive = mixture(family, np.ones(5))
    np.testing.assert_allclose(predictive.mean, mean)
    np.testing.assert_array_equal(predictive.std, std)
    np.testing.assert_allclose(predictive.cdf(predictive.quantile(0.999)), 0.999)


@pytest.mark.long
def test_multivariate_normal(mixture):
    covariance = np.array([[1.0, 1.6], [1.6, 4.0]])
    y = np.stack([X, -X], axis=-1)
    predictive = mixture(
        lambda m, n: dist.MultivariateNormal(jnp.stack([m, -m], -1), covariance), y
    )
    joint = [stats.multivariate_normal(cov=covariance).pdf(y - slope * y) for slope in DRAWS]
    np.testing.assert_allclose(predictive.log_prob(y), np.log(np.mean(joint, axis=0)))
    marginals = Mix([stats.norm(slope * y, [1, 2]) for slope in DRAWS])
    np.testing.assert_allclose(predictive.cdf(y), marginals.cdf(y))
    np.testing.assert_allclose(predictive.std**2, marginals.var())
    region = predictive.region(0.9)
    np.testing.assert_allclose(marginals.cdf(region.upper), 0.975)
    assert region.sizes.shape == (5,)
    assert np.mean([region.contains(sample) for sample in predictive.sample(1000)]) > 0.89


@pytest.mark.slow
def test_multinomial_with_totals_per_row(mixture):
    y = np.stack([TOTALS - 1, np.ones(5, int), np.zeros(5, int)], axis=-1)
    predictive = mixture(lambda m, n: dist.Multinomial(n, logits=m[:, None] * np.arange(3)), y)
    weights = np.exp(DRAWS[:, None, None] * X[:, None] * np.arange(3))
    probs = weights / weights.sum(axis=-1, keepdims=True)
    joint = stats.multinomial.pmf(y, TOTALS, probs).mean(axis=0)
    np.testing.assert_allclose(predictive.log_prob(y), np.log(joint))
    np.testing.assert_allclose(
        predictive.cdf(y), stats.binom.cdf(y, TOTALS[:, None], probs).mean(0)
    )
    samples = predictive.sample(900)
    assert (samples.sum(axis=-1) == TOTALS).all()
    assert (abs(samples.mean(axis=0) - predictive.mean) < 4 * predictive.std / 30).all()


def test_ordinal_is_categorical(mixture):
    cuts, y = np.array([-0.5, 0.0, 1.5]), np.array([0, 1, 2, 3, 3])
    predictive = mixture(lambda m, n: dist.OrderedLogistic(m, cuts), y)
    below = expit(cuts - DRAWS[:, None, None] * X[:, None])
    probs = np.diff(below, prepend=0, append=1)
    assert predictive.kind == "categorical"
    np.testing.assert_allclose(predictive.probs, probs.mean(axis=0))
    np.testing.assert_allclose(predictive.log_prob(y), np.log(probs.mean(axis=0)[np.arange(5), y]))
    np.testing.assert_allclose(predictive.cdf(1), below[..., 1].mean(axis=0))
    np.testing.assert_allclose(predictive.means, probs @ np.arange(4))
    within = stats.entropy(probs, axis=-1).mean(axis=0)
    np.testing.assert_allclose(predictive.aleatoric_entropy, within)
    total = stats.entropy(probs.mean(axis=0), axis=-1)
    np.testing.assert_allclose(predictive.epistemic_entropy, total - within)
    mask = predictive.region(0.8).mask
    held, least = (predictive.probs * mask).sum(1), np.where(mask, predictive.probs, 1).min(1)
    assert ((held >= 0.8) & (held - least < 0.8)).all()
    shares = (predictive.sample(3000)[..., None] == np.arange(4)).mean(axis=0)
    np.testing.assert_allclose(shares, probs.mean(axis=0), atol=4 * 0.5 / 3000**0.5)


def test_several_binary_labels_per_row(mixture):
    y = np.array([[0, 1], [1, 1], [0, 0], [1, 0], [1, 1]])
    predictive = mixture(lambda m, n: dist.Bernoulli(logits=jnp.stack([m, 3 * m], -1)), y)
    ones = expit(DRAWS[:, None, None] * X[:, None] * [1, 3])
    np.testing.assert_allclose(predictive.probs[..., 1], ones.mean(axis=0))
    joint = stats.bernoulli.pmf(y, ones).prod(axis=-1).mean(axis=0)
    np.testing.assert_allclose(predictive.log_prob(y), np.log(joint))
    np.testing.assert_allclose(predictive.std**2, ones.mean(axis=0) * (1 - ones.mean(axis=0)))


@pytest.mark.parametrize("family", [OwnLogistic, lambda m: dist.NegativeBinomial2(m, 2.0)])
def test_nan_in_a_parameter_that_the_class_does_not_keep_raises(predict, family):
    def model(x, y=None):
        numpyro.sample("y", family(jnp.exp(numpyro.sample("a", dist.Normal())) * x**0.5), obs=y)

    with pytest.raises(InferenceError, match="row 1"):
        predict(model, {"x": np.exp(X), "y": TOTALS}, DRAWS, {"x": np.array([1.0, -1.0])})
