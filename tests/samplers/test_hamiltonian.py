import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from bayesuq._fitted.posterior import fit_state
from bayesuq._methods.sampling import chains
from bayesuq._methods.sampling.hamiltonian_tuning import WarmUp
from bayesuq._methods.sampling.initial_chains import scattered_chains
from bayesuq._methods.sampling.trajectories import HamiltonianControls, HamiltonianKernel, no_u_turn
from bayesuq._methods.sampling.whitening import Whitening
from bayesuq._runtime import programs as compiling
from bayesuq._seeds import derive_key
from benchmarks.posteriors import REFERENCES, against_reference, load
from tests.binding import bind_model

COSTLY = ("diamonds", "gp_pois_regr", "low_dim_gauss_mix")


def gamma():
    numpyro.sample("x", dist.Gamma(3.0, 1.0))


def line(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 1e15).expand([2]).to_event(1))
    s = numpyro.sample("s", dist.LogNormal(0, 100))
    numpyro.sample("obs", dist.Normal(b[0] + b[1] * x, s), obs=y)


def line_data(x_mean=0, x_sd=1, y_mean=0, y_sd=1):
    u, noise = np.random.default_rng(0).normal(size=(2, 100))
    return {"x": x_mean + x_sd * u, "y": y_mean + y_sd * (u + noise)}


def two_modes(log_weights, widths):
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
    heights = dist.Normal(jnp.array([-1.5, 1.5]), widths).log_prob(x) + log_weights
    numpyro.factor("modes", jnp.logaddexp(*heights))


def funnel():
    v = numpyro.sample("v", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(v / 2)).expand([9]).to_event(1))


def failed(posterior):
    return {check.name for check in posterior.diagnostics.checks if not check.passed}


def bad_fit(*arguments, **settings):
    with pytest.warns(bq.InferenceWarning):
        return bq.fit(*arguments, **settings)


@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2, 3))])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in COSTLY)) for n in REFERENCES]
)
def test_default_nuts_matches_the_reference_posteriors(shared_data, name, seed):
    posterior = bq.fit(*load(name), seed=seed)
    errors, ratios = against_reference(name, posterior.draws)
    assert posterior.diagnostics.verdict == "ok"
    assert errors.max() < 0.15
    assert np.abs(ratios - 1).max() < 0.12


@pytest.mark.slow
def test_both_forms_of_radon_give_one_posterior(shared_data):
    for name in "radon", "radon_centred":
        posterior = bq.fit(*load(name))
        assert posterior.diagnostics.verdict == "ok"
        assert posterior.draws["sigma_alpha"].mean() == pytest.approx(0.33, abs=0.02)
        assert posterior.draws["mu_alpha"].mean() == pytest.approx(1.49, abs=0.02)


@pytest.mark.parametrize("method", [bq.NUTS, bq.HMC])
@pytest.mark.parametrize("temperature", [1.0, 0.2, 3.0])
def test_draws_follow_a_tempered_gamma(method, temperature):
    posterior = bq.fit(gamma, {}, method(num_draws=10_000, temperature=temperature))
    exact = stats.gamma(2 / temperature + 1, scale=temperature)
    assert posterior.diagnostics.verdict == "ok"
    assert stats.kstest(posterior.draws["x"], exact.cdf).statistic < 0.02
    assert any("temperature" in note for note in posterior.diagnostics.notes) == (temperature != 1)


@pytest.mark.long
@pytest.mark.parametrize(
    "units", [(1.7e9, 1e6, 5e5, 1e5), (0, 1e-6, 0, 1e-6), (2000, 10, 1e6, 1), (0, 1, 1e9, 1e3)]
)
def test_unscaled_data_need_no_tuning(units):
    data = line_data(*units)
    posterior, exact = bq.fit(line, data), stats.linregress(data["x"], data["y"])
    slope = (posterior.draws["b"][:, 1] - exact.slope) / exact.stderr
    assert posterior.diagnostics.verdict == "ok"
    assert abs(slope.mean()) < 0.1
    assert slope.std() == pytest.approx(np.sqrt(98 / 96), rel=0.07)
    assert fit_state(posterior).draws.sample_stats["n_steps"].mean() < 10


def test_trees_at_the_depth_cap_are_not_ok():
    posterior = bad_fit(gamma, {}, bq.NUTS(max_tree_depth=1))
    assert "tree_depth" in failed(posterior)
    assert fit_state(posterior).draws.sample_stats["reached_max_treedepth"].all()


def test_divergences_lead_to_smaller_steps():
    posterior = bq.fit(gamma, {}, bq.NUTS(target_accept=0.3))
    assert posterior.diagnostics.verdict == "ok"
    assert any("times smaller" in note for note in posterior.diagnostics.notes)


@pytest.mark.slow
def test_a_funnel_is_bad():
    assert "e_bfmi" in failed(bad_fit(funnel, {}, bq.NUTS(reparameterize=False, marginalize=False)))


@pytest.mark.slow
def test_a_wall_that_no_step_size_avoids_is_reported():
    def walled():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("wall", jnp.where(x > 0, 0, -jnp.inf))

    posterior = bad_fit(walled, {}, bq.NUTS(num_draws=200))
    assert "divergences" in failed(posterior)
    assert posterior.draws["x"].min() > 0


@pytest.mark.slow
def test_an_improper_posterior_is_bad():
    def loose():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (3,)))
        numpyro.sample("obs", dist.Normal(x[0] + x[1]), obs=1.0)

    assert "r_hat" in failed(bad_fit(loose, {}, bq.NUTS(num_draws=100)))


@pytest.mark.slow
def test_a_chain_is_moved_only_from_a_mode_without_mass():
    method, widths = bq.NUTS(num_chains=12), np.array([0.1, 0.1])
    posterior = bq.fit(two_modes, {"log_weights": np.array([-60.0, 0]), "widths": widths}, method)
    assert posterior.draws["x"].min() > 0
    assert any("stuck" in note for note in posterior.diagnostics.notes)
    problem = bq.Problem(two_modes, {"log_weights": np.array([-60.0, 0]), "widths": widths})
    assert method.run(problem, derive_key(0)).abandoned == pytest.approx(-1.5, abs=0.5)
    posterior = bad_fit(two_modes, {"log_weights": np.array([-3.0, 0]), "widths": widths}, method)
    assert "r_hat" in failed(posterior)


def test_sample_statistics_are_those_of_the_draws():
    for method in "nuts", "hmc":
        posterior = bq.fit(gamma, {}, method)
        x, statistics = posterior.draws["x"], fit_state(posterior).draws.sample_stats
        lp = statistics["lp"]
        assert lp == pytest.approx(stats.gamma(3).logpdf(x) + np.log(x))
        kinetic = statistics["energy"] + lp
        assert kinetic.min() > -1e-9
        assert kinetic.mean() == pytest.approx(0.5, abs=0.07)
        assert statistics["diverging"].dtype == bool
    assert (statistics["n_steps"] == 16).all()


def test_draws_depend_on_the_seed_and_not_on_timing(monkeypatch):
    method = bq.NUTS(num_warmup=50, num_draws=50)
    first, other = (bad_fit(gamma, {}, method, seed=seed).draws["x"] for seed in (0, 1))
    monkeypatch.setattr(chains, "_CALL_SECONDS", 0)
    assert np.array_equal(first, bad_fit(gamma, {}, method, seed=0).draws["x"])
    assert not np.array_equal(first, other)


def test_new_data_and_settings_compile_nothing():
    bq.fit(line, line_data())
    programs = set(compiling._programs)
    bq.fit(line, line_data(5, 2, 3, 4), bq.NUTS(num_warmup=333, target_accept=0.9, temperature=2))
    assert set(compiling._programs) == programs


@pytest.mark.parametrize("num_warmup", [0, 1, 7, 30])
def test_tiny_runs_finish_and_are_bad(num_warmup):
    posterior = bad_fit(gamma, {}, bq.NUTS(num_warmup=num_warmup, num_draws=1, num_chains=1))
    assert posterior.draws["x"].shape == (1,)


@pytest.mark.slow
def test_a_strong_correlation_is_learnt_in_many_dimensions():
    def summed(scales):
        x = numpyro.sample("x", dist.Normal(0, scales).to_event(1))
        numpyro.sample("total", dist.Normal(jnp.sum(x / scales), 0.5), obs=0.0)

    scales = np.logspace(-2, 2, 1000)
    posterior = bq.fit(summed, {"scales": scales})
    assert posterior.diagnostics.verdict == "ok"
    assert np.sum(posterior.draws["x"] / scales, axis=1).std() == pytest.approx(0.5, rel=0.1)
    assert fit_state(posterior).draws.sample_stats["n_steps"].mean() < 40


@pytest.mark.parametrize(
    ("method", "setting", "value"),
    [
        (bq.NUTS, "target_accept", 1),
        (bq.NUTS, "max_tree_depth", 0),
        (bq.NUTS, "max_tree_depth", 2.5),
        (bq.NUTS, "temperature", np.nan),
        (bq.NUTS, "num_warmup", None),
        (bq.HMC, "temperature", 0),
        (bq.HMC, "num_steps", 0),
    ],
)
def test_bad_settings_are_refused(method, setting, value):
    with pytest.raises(bq.DataError, match=setting):
        method(**{setting: value})


def test_a_trajectory_that_closes_its_orbit_between_doublings_ends():
    def standard():
        numpyro.sample("x", dist.Normal().expand([1000]))

    # With this step 15 steps are under half an orbit and 31 are over a whole one.
    start, unit = np.random.default_rng(0).normal(size=1000), Whitening.diagonal(np.ones(1000))
    members = [chains.Chain(start, unit, derive_key(0), 0.205)]
    sampler = chains.Chains(
        bind_model(standard, {}), HamiltonianKernel(no_u_turn, 10, 0), 1, members
    )
    assert sampler.advance(20, HamiltonianControls()).statistics["n_steps"].max() == 31


def test_warm_up_lets_a_caller_change_the_model_between_windows():
    data = line_data()
    bound, shift = bind_model(line, data), np.array([1000.0, 0, 0])
    shifted = bound.with_data({"y": data["y"] + shift[0]}, None)

    def revise(sampler, window):
        if sampler.bound is shifted:
            return window
        sampler.bound = shifted
        for chain in sampler.members:
            chain.position = chain.position + shift
        return window._replace(positions=window.positions + shift)

    members = scattered_chains(bound, derive_key(0), 4, 1)
    sampler = chains.Chains(bound, bq.NUTS()._kernel, 1, members)
    WarmUp(sampler, 0.85, lambda count: None, revise).adapt(400)
    intercepts = sampler.advance(500, HamiltonianControls()).positions[..., 0]
    exact = stats.linregress(data["x"], data["y"] + shift[0])
    assert abs(intercepts.mean() - exact.intercept) < 0.12 * exact.intercept_stderr


def test_progress_counts_every_step_once():
    bound, counts = bind_model(gamma, {}), []
    sampler = chains.Chains(
        bound, bq.NUTS()._kernel, 1, scattered_chains(bound, derive_key(0), 3, 1)
    )
    kept = np.arange(4, 1500, 5)
    trace = sampler.advance(1500, HamiltonianControls(), counts.append, kept=kept)
    assert sum(counts) == 3 * 1500
    x = trace.positions[..., 0]
    assert trace.statistics["lp"][:, kept] == pytest.approx(stats.gamma(3).logpdf(np.exp(x)) + x)
