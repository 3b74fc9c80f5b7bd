import re

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from bayesuq._fitted.posterior import fit_state
from bayesuq._report.fit_methods import methods_paragraph
from tests.browser.conftest import browser  # noqa: F401
from tests.browser.inspecting import faults
from tests.checking.exact import Exact, Scattered, counts, draw_counts, draw_regression, regression

pytestmark = pytest.mark.filterwarnings("ignore::bayesuq.InferenceWarning")

RNG = np.random.default_rng(0)


def page_of(posterior, tmp_path):
    posterior.save_report(tmp_path / "fit.html")
    return (tmp_path / "fit.html").read_text("utf-8")


@pytest.mark.slow
def test_the_page_holds_every_check(tmp_path):
    y = RNG.negative_binomial(2, 0.4, 200)
    posterior = bq.fit(counts, {"y": y}, Exact(draw_counts))
    page = page_of(posterior, tmp_path)
    assert "The model does not reproduce the data." in page
    assert "The counts are overdispersed." in page
    assert f"{posterior.draws['rate'].mean():.2f}" in page
    assert f"elpd is {posterior.loo().elpd:,.1f}" in page
    assert "The likelihood for 200 rows is Poisson." in page
    assert "https:" not in page


@pytest.mark.slow
def test_without_its_model_the_page_says_what_is_missing(tmp_path):
    data = {"x": RNG.normal(size=200), "y": RNG.normal(size=200)}
    coords = {"beta_dim_0": ["<b>$level", "slope"]}
    bq.fit(regression, data, Exact(draw_regression), coords=coords).save(tmp_path / "fit.nc")
    page = page_of(bq.load(tmp_path / "fit.nc"), tmp_path)
    assert page.count("loaded without its model") == 3
    assert "beta[&lt;b&gt;$level]" in page


def lifetimes(over, y=None):
    centre = numpyro.sample("centre", dist.StudentT(3, 0, 2.5))
    spread = numpyro.sample("spread", dist.TruncatedNormal(1, 2, low=0))
    effect = numpyro.sample("effect", dist.Normal(centre, spread).expand([3]))
    slope = numpyro.sample("slope", dist.Normal(np.array([1, 2]), 2 * spread).to_event(1))
    numpyro.sample("free", dist.Normal().mask(False))
    numpyro.factor("penalty", -(effect.sum() ** 2) - slope[0] ** 2)
    time = dist.Weibull(jnp.exp(effect[0]), 1.5)
    numpyro.sample("obs", dist.RightCensoredDistribution(time, over), obs=y)


def fit_lifetimes():
    y = np.linspace(0.1, 2, 20)
    return bq.fit(lifetimes, {"y": y.clip(max=1.25), "over": y > 1.25}, Scattered())


def test_the_methods_paragraph_states_the_whole_model():
    paragraph = methods_paragraph(fit_state(fit_lifetimes()), None, None, None)
    for expected in (
        "centre ~ StudentT(df=3, loc=0, scale=2.5)",
        "spread ~ Truncated(Normal(loc=1, scale=2), low=0)",
        "effect ~ Normal(loc=centre, scale=spread)",
        "slope ~ Normal(loc=[1, 2], scale=f(spread))",
        "free ~ ImproperUniform",
        "for 20 rows is Weibull, with 8 right-censored values.",
        "the factor penalty.",
    ):
        assert expected in paragraph


@pytest.mark.slow
def test_no_imputed_value_is_shown_as_observed(tmp_path):
    page = " ".join(re.sub("<[^>]*>", " ", page_of(fit_lifetimes(), tmp_path)).split())
    assert "minimum 0.100" in page
    assert "maximum over 1.25" in page
    assert "Observed" not in page


def towns(town, y=None):
    level = numpyro.sample("level", dist.Normal(0, 0.3))
    noise = numpyro.sample("noise", dist.HalfNormal(5))
    with numpyro.plate("place", 3):
        effect = numpyro.sample("effect", dist.Normal(0, 1))
    numpyro.sample("obs", dist.Normal(level + effect[town], noise), obs=y)


@pytest.mark.docs
@pytest.mark.parametrize("method", ["nuts", "map", "prior"])
def test_the_page_is_legible_in_a_browser(browser, method, tmp_path):  # noqa: F811
    data = {"town": np.tile(["Ely", "Ayr", "Rye"], 40), "y": 4 + RNG.standard_t(3, 120)}
    assert "effect[Ayr]" in page_of(bq.fit(towns, data, method), tmp_path)
    for width in (390, 1280):
        assert faults(browser, tmp_path / "fit.html", width) == []
