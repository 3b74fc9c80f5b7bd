"""Every NumPyro family as a likelihood, far tails too: against SciPy, or else its own samples."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, optimize, stats
from scipy.special import expit

# Each family is a function of a positive number, which is these in the three rows.
S = np.array([0.3, 1.0, 6.0])
EYE, ROOT = np.eye(2), np.array([[1.0, 0], [0.6, 0.8]])


class Cut:
    """A continuous SciPy distribution, truncated."""

    def __init__(self, base, low, high):
        self.base, self.low, self.high = base, low, high
        self.kept = base.sf(low) - base.sf(high)

    def logpdf(self, y):
        return self.base.logpdf(y) - np.log(self.kept)

    def cdf(self, y):
        return (self.base.sf(self.low) - self.base.sf(y)) / self.kept

    def ppf(self, q):
        high = min(self.high, self.low + 100)
        return optimize.brentq(lambda y: self.cdf(y) - q, self.low, high, xtol=1e-15)

    def stats(self):
        def moment(function):
            def integrand(y):
                return function(y) * np.exp(self.logpdf(y))

            return integrate.quad(integrand, self.low, self.high)[0]

        mean = moment(lambda y: y)
        return mean, moment(lambda y: (y - mean) ** 2)


def counts(base, zero, *, hurdle):
    """A SciPy distribution of counts, with other mass at zero."""
    probs = base.pmf(np.arange(400))
    if hurdle:
        probs = np.r_[0, probs[1:] / probs[1:].sum()]
    return stats.rv_discrete(values=(np.arange(400), (1 - zero) * probs + zero * np.eye(400)[0]))


def von_mises(s):
    return Cut(stats.vonmises(4 * s, np.log(s)), -np.pi, np.pi)


SCALARS = {
    "AsymmetricLaplace": (
        lambda s: dist.AsymmetricLaplace(1.0, 2.0, s),
        lambda s: stats.laplace_asymmetric(s, 1, 2),
    ),
    "AsymmetricLaplaceQuantile": (
        lambda s: dist.AsymmetricLaplaceQuantile(1.0, s, 0.2),
        lambda s: stats.laplace_asymmetric(0.5, 1, s / 0.4),
    ),
    "Beta": (lambda s: dist.Beta(s, 2.0), lambda s: stats.beta(s, 2)),
    "BetaProportion": (
        lambda s: dist.BetaProportion(0.2, 9 * s),
        lambda s: stats.beta(1.8 * s, 7.2 * s),
    ),
    "Cauchy": (lambda s: dist.Cauchy(1.0, s), lambda s: stats.cauchy(1, s)),
    "Chi2": (dist.Chi2, stats.chi2),
    "Dagum": (lambda s: dist.Dagum(s, 4.0, 2.0), lambda s: stats.burr(4, s, 0, 2)),
    "DoublyTruncatedPowerLaw": (
        lambda s: dist.DoublyTruncatedPowerLaw(-1 - s, 1.0, 9.0),
        lambda s: stats.truncpareto(s, 9),
    ),
    "Exponential": (dist.Exponential, lambda s: stats.expon(0, 1 / s)),
    "FoldedDistribution": (lambda s: dist.FoldedDistribution(dist.Normal(s)), stats.foldnorm),
    "Gamma": (lambda s: dist.Gamma(s, 3.0), lambda s: stats.gamma(s, 0, 1 / 3)),
    "Gompertz": (lambda s: dist.Gompertz(s**3, 2.0), lambda s: stats.gompertz(s**3, 0, 0.5)),
    "Gumbel": (lambda s: dist.Gumbel(1.0, s), lambda s: stats.gumbel_r(1, s)),
    "HalfCauchy": (dist.HalfCauchy, lambda s: stats.halfcauchy(0, s)),
    "HalfNormal": (dist.HalfNormal, lambda s: stats.halfnorm(0, s)),
    "InverseGamma": (
        lambda s: dist.InverseGamma(s + 0.5, 2.0),
        lambda s: stats.invgamma(s + 0.5, 0, 2),
    ),
    "Kumaraswamy": (lambda s: dist.Kumaraswamy(s, 1.0), stats.powerlaw),
    "Laplace": (lambda s: dist.Laplace(1.0, s), lambda s: stats.laplace(1, s)),
    "Levy": (lambda s: dist.Levy(1.0, s), lambda s: stats.levy(1, s)),
    "Logistic": (lambda s: dist.Logistic(1.0, s), lambda s: stats.logistic(1, s)),
    "LogNormal": (lambda s: dist.LogNormal(0.0, s), stats.lognorm),
    "LogUniform": (lambda s: dist.LogUniform(0.1, 1 + s), lambda s: stats.loguniform(0.1, 1 + s)),
    "LowerTruncatedPowerLaw": (
        lambda s: dist.LowerTruncatedPowerLaw(-1.5 - s, 1.0),
        lambda s: stats.pareto(s + 0.5),
    ),
    "Normal": (lambda s: dist.Normal(1e6, s), lambda s: stats.norm(1e6, s)),
    "Pareto": (lambda s: dist.Pareto(2.0, s + 0.5), lambda s: stats.pareto(s + 0.5, 0, 2)),
    "SoftLaplace": (lambda s: dist.SoftLaplace(1.0, s), lambda s: stats.hypsecant(1, s)),
    "StudentT": (lambda s: dist.StudentT(s + 1, 1.0, 2.0), lambda s: stats.t(s + 1, 1, 2)),
    "Uniform": (lambda s: dist.Uniform(-s, s), lambda s: stats.uniform(-s, 2 * s)),
    "VonMises": (lambda s: dist.VonMises(jnp.log(s), 4 * s), von_mises),
    "Weibull": (lambda s: dist.Weibull(2.0, s), lambda s: stats.weibull_min(s, 0, 2)),
    "LeftTruncatedDistribution": (
        lambda s: dist.TruncatedNormal(1 - 9 * s, 1.0, low=0.0),
        lambda s: stats.truncnorm(9 * s - 1, np.inf, 1 - 9 * s),
    ),
    "RightTruncatedDistribution": (
        lambda s: dist.TruncatedNormal(9 * s - 9, 1.0, high=0.0),
        lambda s: stats.truncnorm(-np.inf, 9 - 9 * s, 9 * s - 9),
    ),
    "TwoSidedTruncatedDistribution": (
        lambda s: dist.TruncatedNormal(-s, 0.1, low=-1.0, high=1.0),
        lambda s: stats.truncnorm(10 * (s - 1), 10 * (s + 1), -s, 0.1),
    ),
    "TruncatedCauchy": (
        lambda s: dist.TruncatedCauchy(-s, 0.1, low=-1.0, high=1.0),
        lambda s: Cut(stats.cauchy(-s, 0.1), -1, 1),
    ),
    "TruncatedLaplace": (
        lambda s: dist.TruncatedDistribution(dist.Laplace(-10 * s), 0.0, 3.0),
        lambda s: stats.truncexpon(3),
    ),
    "LeftTruncatedGamma": (
        lambda s: dist.TruncatedGamma(3.0, 1.0, low=10 * s),
        lambda s: Cut(stats.gamma(3), 10 * s, np.inf),
    ),
    "RightTruncatedGamma": (
        lambda s: dist.TruncatedGamma(3.0, 1.0, high=s),
        lambda s: Cut(stats.gamma(3), 0, s),
    ),
    "TwoSidedTruncatedGamma": (
        lambda s: dist.TruncatedGamma(3.0, s, low=9.0, high=11.0),
        lambda s: Cut(stats.gamma(3, 0, 1 / s), 9, 11),
    ),
    "BetaBinomial": (lambda s: dist.BetaBinomial(s, 2.0, 30), lambda s: stats.betabinom(30, s, 2)),
    "BetaNegativeBinomial": (
        lambda s: dist.BetaNegativeBinomial(s, 9.0, 4.0),
        lambda s: stats.betanbinom(4, 9, s),
    ),
    "BinomialLogits": (
        lambda s: dist.Binomial(900, logits=-s),
        lambda s: stats.binom(900, expit(-s)),
    ),
    "BinomialProbs": (lambda s: dist.Binomial(30, s / 6.1), lambda s: stats.binom(30, s / 6.1)),
    "DiscreteUniform": (
        lambda s: dist.DiscreteUniform(-2, jnp.floor(s + 0.5).astype(int)),
        lambda s: stats.randint(-2, round(s) + 1),
    ),
    "GammaPoisson": (lambda s: dist.GammaPoisson(2.0, s), lambda s: stats.nbinom(2, s / (1 + s))),
    "GeometricLogits": (lambda s: dist.Geometric(logits=-s), lambda s: stats.geom(expit(-s), -1)),
    "GeometricProbs": (lambda s: dist.Geometric(s / 7), lambda s: stats.geom(s / 7, -1)),
    "NegativeBinomial2": (
        lambda s: dist.NegativeBinomial2(9.0, s**6),
        lambda s: stats.nbinom(s**6, s**6 / (s**6 + 9)),
    ),
    "NegativeBinomialLogits": (
        lambda s: dist.NegativeBinomialLogits(2.0, s),
        lambda s: stats.nbinom(2, expit(-s)),
    ),
    "NegativeBinomialProbs": (
        lambda s: dist.NegativeBinomialProbs(2.0, s / 7),
        lambda s: stats.nbinom(2, 1 - s / 7),
    ),
    "Poisson": (lambda s: dist.Poisson(s**6), lambda s: stats.poisson(s**6)),
    "HurdlePoisson": (
        lambda s: dist.HurdlePoisson(0.2, s**2),
        lambda s: counts(stats.poisson(s**2), 0.2, hurdle=True),
    ),
    "HurdleLogits": (
        lambda s: dist.HurdleLogits(dist.NegativeBinomial2(s, 2.0), -s),
        lambda s: counts(stats.nbinom(2, 2 / (2 + s)), expit(-s), hurdle=True),
    ),
    "ZeroInflatedPoisson": (
        lambda s: dist.ZeroInflatedPoisson(0.2, s**2),
        lambda s: counts(stats.poisson(s**2), 0.2, hurdle=False),
    ),
    "ZeroInflatedLogits": (
        lambda s: dist.ZeroInflatedNegativeBinomial2(s, 2.0, gate_logits=-s),
        lambda s: counts(stats.nbinom(2, 2 / (2 + s)), expit(-s), hurdle=False),
    ),
}


def pair(s):
    return jnp.stack([s, jnp.ones_like(s)], -1)


def matrix(s):
    return s[:, None, None] * ROOT


SAMPLED = {
    "CAR": lambda s: dist.CAR(pair(s), 0.5, 1.0, 1 - EYE),
    "CirculantNormal": lambda s: dist.CirculantNormal(pair(s), jnp.array([2.0, 1.0])),
    "Dirichlet": lambda s: dist.Dirichlet(pair(s)),
    "DirichletMultinomial": lambda s: dist.DirichletMultinomial(pair(s), 9),
    "GaussianCopula": lambda s: dist.GaussianCopula(dist.Normal(pair(s)), None, ROOT),
    "GaussianRandomWalk": lambda s: dist.GaussianRandomWalk(s, 3),
    "GaussianStateSpace": lambda s: dist.GaussianStateSpace(3, ROOT, scale_tril=matrix(s)),
    "HurdleGamma": lambda s: dist.HurdleGamma(0.2, s),
    "HurdleLogNormal": lambda s: dist.HurdleLogNormal(0.2, s, 0.4),
    "InverseWishart": lambda s: dist.InverseWishart(14 + s, scale_tril=ROOT),
    "InverseWishartCholesky": lambda s: dist.InverseWishartCholesky(6 + s, scale_tril=ROOT),
    "LKJ": lambda s: dist.LKJ(2, s + 1),
    "LKJCholesky": lambda s: dist.LKJCholesky(2, s + 1),
    "LowRankMultivariateNormal": lambda s: dist.LowRankMultivariateNormal(pair(s), ROOT, pair(s)),
    "MatrixNormal": lambda s: dist.MatrixNormal(matrix(s), ROOT, ROOT),
    "MultinomialLogits": lambda s: dist.Multinomial(9, logits=pair(s) / 2),
    "MultinomialProbs": lambda s: dist.Multinomial(9, pair(s) / (1 + s[:, None])),
    "MultivariateNormal": lambda s: dist.MultivariateNormal(pair(s), scale_tril=matrix(s)),
    "MultivariateStudentT": lambda s: dist.MultivariateStudentT(8 + s, pair(s), ROOT),
    "ProjectedNormal": lambda s: dist.ProjectedNormal(pair(s)),
    "RelaxedBernoulliLogits": lambda s: dist.RelaxedBernoulliLogits(2.0, s),
    "SineSkewed": lambda s: dist.SineSkewed(dist.VonMises(pair(s), 2.0).to_event(1), pair(s) / 8),
    "Wishart": lambda s: dist.Wishart(3 + s, scale_tril=ROOT),
    "WishartCholesky": lambda s: dist.WishartCholesky(3 + s, scale_tril=ROOT),
    "ZeroSumNormal": lambda s: dist.ZeroSumNormal(2.0, (3,)).expand(s.shape),
}
QUICK = ("TwoSidedTruncatedDistribution", "VonMises")


def cases(table):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in table]


def predictive_of(predict, family, y):
    def model(s, y=None):
        numpyro.sample("y", family(s * jnp.exp(numpyro.sample("u", dist.Normal()))), obs=y)

    return predict(model, {"s": S, "y": y}, [0.0])


@pytest.mark.long
@pytest.mark.parametrize("name", cases(SCALARS))
def test_against_scipy(predict, name):
    ours, theirs = SCALARS[name]
    rows = [theirs(s) for s in S]
    is_count = hasattr(rows[0], "pmf")

    def truth(method, values):
        pairs = zip(rows, np.broadcast_to(values, 3), strict=True)
        return np.array([getattr(row, method)(value) for row, value in pairs])

    predictive = predictive_of(predict, ours, truth("ppf", 0.5).astype(int if is_count else float))
    mean, variance = np.transpose([row.stats() for row in rows])
    np.testing.assert_allclose(predictive.mean, mean, rtol=1e-4, atol=1e-7)
    has_variance = np.isfinite(variance)
    np.testing.assert_array_equal(np.isfinite(predictive.std), has_variance)
    np.testing.assert_allclose(predictive.std[has_variance] ** 2, variance[has_variance], rtol=2e-4)
    for q in (1e-8, 0.31, 1 - 1e-8):
        y, least = truth("ppf", q), min(q, 1 - q)
        density = truth("logpmf" if is_count else "logpdf", y)
        np.testing.assert_allclose(predictive.log_prob(y), density, atol=1e-5)
        np.testing.assert_allclose(predictive.cdf(y), truth("cdf", y), 1e-10, 1e-3 * least)
        if is_count:
            np.testing.assert_allclose(predictive.quantile(q), y, rtol=1e-4)
        else:
            np.testing.assert_allclose(truth("cdf", predictive.quantile(q)), q, 0, 1e-3 * least)
    samples = predictive.sample(1000).T
    pit = [row.cdf(values) for row, values in zip(rows, samples, strict=True)]
    if is_count:
        steps = [row.pmf(values) for row, values in zip(rows, samples, strict=True)]
        pit -= np.random.default_rng(0).random(samples.shape) * steps
    assert stats.kstest(np.ravel(pit), "uniform").pvalue > 1e-4


@pytest.mark.parametrize("name", cases(SAMPLED))
def test_against_its_own_samples(predict, name):
    family, count = SAMPLED[name], 20_000

    def simulate(key):
        values = family(jnp.asarray(S)).sample(key, (count,))
        return values, family(jnp.asarray(S)).log_prob(values[0])

    with jax.enable_x64(True):
        samples, density = jax.device_get(jax.jit(simulate)(jax.random.key(0)))
    predictive = predictive_of(predict, family, samples[0])
    np.testing.assert_allclose(predictive.log_prob(samples[0]), density, atol=1e-6)
    # Five standard errors, of these samples and of as many behind the predictive.
    error, squares = 5 * (2 / count) ** 0.5, (samples - samples.mean(axis=0)) ** 2
    assert (abs(predictive.mean - samples.mean(axis=0)) <= error * samples.std(0) + 1e-9).all()
    assert (abs(predictive.std**2 - squares.mean(axis=0)) <= error * squares.std(0) + 1e-9).all()
    upper = predictive.quantile(0.8)
    assert ((samples <= upper + 1e-9).mean(axis=0) > 0.8 - 0.4 * error).all()
    assert ((samples < upper - 1e-9).mean(axis=0) < 0.8 + 0.4 * error).all()


def test_no_family_is_left_out():
    """A NumPyro that adds one must not have its moments taken on trust."""
    elsewhere = ("Bernoulli", "Categorical", "Ordered", "Mixture", "Censored", "Transformed")
    wrappers = {"Distribution", "ExpandedDistribution", "Independent", "MaskedDistribution"}
    bases = {"HurdleProbs", "ZeroInflatedProbs"}
    # These have no density, no parameter to fit, or a sampler that needs TensorFlow.
    unfit = {"Delta", "ImproperUniform", "Unit", "TruncatedPolyaGamma", "GaussianCopulaBeta"}
    families = {
        name
        for name, family in inspect.getmembers(dist, inspect.isclass)
        if issubclass(family, dist.Distribution) and not any(part in name for part in elsewhere)
    }
    # These declare no variance, so their moments come from samples. The second's sampler needs
    # more memory than a test may use.
    undeclared = {"EulerMaruyama", "SineBivariateVonMises"}
    assert families - {*SCALARS, *SAMPLED} - wrappers - bases - unfit == undeclared
