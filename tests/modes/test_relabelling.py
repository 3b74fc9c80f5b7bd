"""Mixtures whose labels can switch, against the conjugate answers for well separated classes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bayesuq as bq
from bayesuq._methods.label_symmetry import label_symmetry
from bayesuq._methods.problem import bound_model

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

COUNTS = np.array([30, 12, 18])
LABELS = np.repeat(np.arange(3), COUNTS)
Y = np.array([-12.0, 0, 12])[LABELS] + np.random.default_rng(0).normal(size=60)


def same_family(y, centres=0.0):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(3)))
    mu = numpyro.sample("mu", dist.Normal(centres, 10).expand([3]))
    numpyro.sample("obs", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(mu)), obs=y)


def with_classes(y):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(3)))
    mu = numpyro.sample("mu", dist.Normal(0, 10).expand([3]))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", dist.Categorical(weights))
        numpyro.sample("obs", dist.Normal(mu[z]), obs=y)


def named_apart(y):
    share = numpyro.sample("share", dist.Beta(2, 2))
    first, second = (numpyro.sample(name, dist.Normal(0, 10)) for name in ("first", "second"))
    each = [dist.Normal(centre).log_prob(y) for centre in (first, second)]
    numpyro.factor(
        "rows", jnp.logaddexp(jnp.log(share) + each[0], jnp.log1p(-share) + each[1]).sum()
    )


def hidden_chain(y):
    moves = numpyro.sample("moves", dist.Dirichlet(np.ones((2, 2))).to_event(1))
    mu = numpyro.sample("mu", dist.Normal(0, 10).expand([2]))

    def step(belief, value):
        ahead = jnp.logaddexp(*(belief[:, None] + jnp.log(moves)))
        return ahead + dist.Normal(mu).log_prob(value), None

    numpyro.factor("rows", jnp.logaddexp(*jax.lax.scan(step, jnp.zeros(2), y)[0]))


def exchangeable(y):
    numpyro.sample("obs", dist.Normal(numpyro.sample("a", dist.Normal().expand([2])).sum()), obs=y)


def two_wells_each(y):
    x = numpyro.sample("x", dist.Normal().expand([3]))
    numpyro.factor("wells", jnp.logaddexp(-9 * (x - 1) ** 2, -9 * (x + 1) ** 2).sum())
    numpyro.sample("obs", dist.Normal(x.sum(), 100), obs=y)


def exact_log_evidence():
    each = [
        stats.multivariate_normal(cov=np.eye(n) + 100).logpdf(Y[k == LABELS])
        for k, n in enumerate(COUNTS)
    ]
    return sum(each) + special.gammaln(COUNTS + 1).sum() - special.gammaln(63) + np.log(2 * 6)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "method"),
    [
        (same_family, "nuts"),
        (same_family, "laplace"),
        pytest.param(same_family, "full_rank", marks=slow),
        pytest.param(same_family, "smc", marks=slow),
        pytest.param(with_classes, "nuts", marks=slow),
    ],
)
def test_relabelled_draws_are_ok_and_keep_the_whole_evidence(model, method):
    posterior = bq.fit(model, {"y": Y}, method)
    assert posterior.diagnostics.verdict == "ok", posterior.diagnostics.reasons
    assert "relabelled" in " ".join(posterior.diagnostics.notes)
    mu, precisions = posterior.draws["mu"], COUNTS + 0.01
    np.testing.assert_allclose(mu.mean(axis=0), np.bincount(LABELS, Y) / precisions, atol=0.04)
    np.testing.assert_allclose(mu.std(axis=0), precisions**-0.5, rtol=0.1)
    np.testing.assert_allclose(posterior.draws["weights"].mean(0), (COUNTS + 1) / 63, atol=0.01)
    if "z" in posterior.draws:
        assert (posterior.draws["z"] == LABELS).all()
    for found in posterior.evidence().log_evidence, posterior.info.get("log_evidence"):
        assert found is None or found == pytest.approx(exact_log_evidence(), abs=0.1)


@pytest.mark.parametrize(
    ("model", "data", "sites"),
    [
        (named_apart, {}, [("first", "second"), ("share",)]),
        (hidden_chain, {}, [("mu",), ("moves",)]),
        (same_family, {"centres": np.array([-0.01, 0, 0.01])}, None),
        (exchangeable, {}, None),
        (two_wells_each, {}, None),
    ],
)
def test_only_a_mixture_whose_density_is_unchanged_has_the_symmetry(model, data, sites):
    bound = bound_model(bq.Problem(model, {"y": Y, **data}))
    found = label_symmetry(bound, np.random.default_rng(0).normal(size=(4, bound.size)))
    assert (found and [part.sites for part in found.parts]) == sites


@slow
def test_a_mode_that_is_no_relabelling_is_still_missed():
    def with_a_sign(y):
        same_family(y)
        numpyro.factor("sign", -50 * (numpyro.sample("root", dist.Normal(0, 3)) ** 2 - 4) ** 2)

    class OneSign(bq.Method):
        def run(self, problem, key):
            answer = bq.Laplace().run(problem, key)
            return bq.Approximation(answer.positions, log_q=answer.log_q)

    checks = bq.fit(with_a_sign, {"y": Y}, OneSign()).diagnostics.checks
    assert [check.name for check in checks if not check.passed] == ["missed_mass"]


def test_components_that_no_valley_parts_are_left_as_they_are():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 0.1).expand([2]))
        numpyro.factor("rows", jnp.logaddexp(*dist.Normal(mu[:, None], 20).log_prob(y)).sum())

    posterior = bq.fit(model, {"y": Y}, "laplace")
    assert posterior.diagnostics.verdict == "ok"
    np.testing.assert_allclose(posterior.draws["mu"].mean(axis=0), 0, atol=0.015)


def test_overlapping_components_are_ordered_alike_whatever_the_draws():
    def model(y):
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(2)))
        means = numpyro.sample("means", dist.Normal(np.zeros(2), 3))
        numpyro.sample(
            "obs", dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(means)), obs=y
        )

    bound = bound_model(bq.Problem(model, {"y": np.linspace(-2, 2, 30)}))
    positions = np.random.default_rng(0).normal(size=(500, 3)) + np.array([1.0, -0.5, 0.5])
    means = label_symmetry(bound, positions).relabelled(positions)[:, 1:]
    np.testing.assert_allclose(means, np.sort(positions[:, 1:], axis=1))
