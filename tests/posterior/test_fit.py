"""What `fit` does with any method's answer, shown with methods written for the purpose."""

import logging
from dataclasses import dataclass

import arviz_plots
import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesuq as bq
from tests.posterior.example import DATA, model


def standard_normal():
    numpyro.sample("<b>$z$", dist.Normal(0, 1))


@dataclass(frozen=True, kw_only=True)
class Proposal(bq.Method):
    width: float = 1.0
    report: str = "nothing"
    num_draws: int = 4000

    def run(self, problem, key):
        draws = self.width * np.random.default_rng(key).normal(size=(1, self.num_draws, 1))
        log_q = stats.norm(0, self.width).logpdf(draws[..., 0])
        return bq.Approximation(
            draws,
            log_q=log_q if self.report == "density" else None,
            log_weights=stats.norm.logpdf(draws[..., 0]) - log_q
            if self.report == "weights"
            else None,
        )


def test_a_verdict_is_earned():
    assert bq.fit(standard_normal, {}, Proposal(report="density")).diagnostics.verdict == "ok"
    unchecked = bq.fit(standard_normal, {}, Proposal()).diagnostics
    assert unchecked.verdict == "unchecked"
    assert "bq.compare" in unchecked.reasons[0]
    with pytest.warns(bq.InferenceWarning, match="Do not trust"):
        narrow = bq.fit(standard_normal, {}, Proposal(width=1 / 3, report="density"))
    assert narrow.diagnostics.verdict == "bad"


def test_nan_never_passes():
    assert not bq.Check.at_most("k", np.nan, 0.7, "").passed
    assert not bq.Check.at_least("ess", np.nan, 400, "").passed
    with pytest.raises(bq.InferenceError, match="NaN"):
        bq.fit(standard_normal, {}, Proposal(width=np.nan))


def test_weighted_draws_are_resampled_to_equal_weights():
    (draws,) = bq.fit(standard_normal, {}, Proposal(width=2.0, report="weights")).draws.values()
    assert draws.std() == pytest.approx(1.0, abs=0.06)


def test_a_sites_name_stays_text_in_a_notebook():
    posterior = bq.fit(standard_normal, {}, Proposal())
    assert "&lt;b&gt;$z$" in posterior._repr_html_()
    assert "Verdict: unchecked" in repr(posterior)


def test_mistyped_settings_are_named():
    with pytest.raises(bq.DataError, match="Did you mean 'laplace'"):
        bq.fit(model, DATA, "laplase")
    with pytest.raises(bq.DataError, match="num_draws"):
        bq.NUTS(num_draws=0)
    with pytest.raises(bq.DataError, match="seed"):
        bq.fit(model, DATA, seed=0.5)


def test_progress_is_shown_only_when_asked_for(capsys):
    bq.fit(model, DATA)
    assert capsys.readouterr().err == ""
    bq.fit(model, DATA, progress=True)
    assert "nuts: " in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize("method", ["nuts", "laplace"])
def test_arviz_summarises_plots_and_cross_validates(method):
    posterior = bq.fit(model, DATA, method)
    tree, draws = posterior.to_arviz(), posterior.draws
    mean = draws["line/a"][:, None] + draws["line/b"][:, None] * DATA["x"]
    expected = stats.norm(mean, draws["noise"][:, None]).logpdf(DATA["y"])
    np.testing.assert_allclose(tree["log_likelihood"]["obs"].values.reshape(-1, 12), expected)
    assert np.isfinite(arviz_stats.loo(tree).elpd)
    # Independent draws have no chains to compare.
    assert np.isnan(arviz_stats.summary(tree, round_to="none")["r_hat"]).all() == (method != "nuts")
    assert arviz_plots.plot_trace(tree, backend="matplotlib").viz["figure"].item().axes


@pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")
@pytest.mark.parametrize("method", ["nuts", "laplace"])
def test_a_refit_on_new_data_compiles_nothing(method, caplog):
    before = bq.fit(model, DATA, method)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        after = bq.fit(model, {**DATA, "y": DATA["y"] + 5}, method)
    assert not [line for line in caplog.messages if "Finished XLA compilation" in line]
    assert after.draws["line/a"].mean() == pytest.approx(before.draws["line/a"].mean() + 5, abs=0.1)
