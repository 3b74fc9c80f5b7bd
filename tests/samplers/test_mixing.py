import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size
from scipy.signal import lfilter

from bayesuq._diagnostics.mixing import cannot_certify, mixing_checks
from bayesuq._diagnostics.verdict import Diagnostics


def autoregression(shape, correlation=0.0, seed=0):
    noise = np.random.default_rng(seed).standard_normal(shape)
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=1)


def judge(on_predictions=False, **draws):
    return Diagnostics(mixing_checks(draws, on_predictions=on_predictions))


def value(diagnostics, name):
    return next(check.value for check in diagnostics.checks if check.name == name)


def test_ess_matches_theory_and_numpyro():
    draws = autoregression((4, 5000), 0.6)
    result = judge(a=draws)
    assert result.verdict == "ok"
    assert value(result, "ess_bulk") == pytest.approx(20_000 * 0.4 / 1.6, rel=0.15)
    assert value(result, "ess_bulk") == pytest.approx(effective_sample_size(draws), rel=0.05)


@pytest.mark.parametrize("columns", [3, 1000])
@pytest.mark.parametrize("fault", ["shifted", "wider", "stuck", "drifting", "nan", "inf"])
def test_one_faulty_element_is_found_and_named(fault, columns):
    draws = autoregression((4, 400, 2, columns), 0.2)
    chain = draws[3, :, 1, 2]
    chain[:] = {
        "shifted": chain + 1,
        "wider": chain * 4,
        "stuck": 0.01,
        "drifting": chain + np.linspace(-2, 2, 400),
        "nan": np.r_[np.nan, chain[1:]],
        "inf": np.r_[np.inf, chain[1:]],
    }[fault]
    result = judge(other=autoregression((4, 400), seed=1), w=draws)
    assert result.verdict == "bad"
    assert "R-hat of w[1, 2]" in result.reasons[0]


def test_many_mixed_parameters_raise_no_false_alarm():
    result = judge(w=autoregression((4, 1000, 2000), 0.65))
    assert result.verdict == "ok"
    assert value(result, "r_hat") > 1.01


def test_constant_elements_are_no_fault():
    factor = np.tril(autoregression((4, 500, 2, 2)))
    factor[..., 0, 0] = 1 + np.finfo(float).eps * np.arange(4)[:, None]
    assert judge(factor=factor, empty=np.zeros((4, 500, 0))).verdict == "ok"


def test_chains_that_stand_still_are_bad():
    assert judge(a=np.ones((4, 500))).verdict == "bad"
    assert judge(a=np.arange(4.0)[:, None] + np.zeros(500)).verdict == "bad"


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_units_do_not_matter(scale):
    draws = autoregression((4, 500), 0.9)
    assert judge(a=scale * draws).checks == judge(a=draws).checks


def test_one_chain_can_fail_but_cannot_certify():
    draws = autoregression((1, 1001))
    assert judge(a=draws).verdict == "unchecked"
    assert judge(a=draws + np.linspace(0, 3, 1001)).verdict == "bad"


@pytest.mark.parametrize("chains", [1, 4])
@pytest.mark.parametrize("draws", [1, 7, 8, 20])
def test_few_draws_are_not_trusted(chains, draws):
    result = judge(a=autoregression((chains, draws, 400)))
    assert result.verdict == "bad"
    assert any("num_draws" in reason for reason in result.reasons)


@pytest.mark.parametrize("shift", [0, 0.3, 1, 3])
def test_chains_that_are_said_to_be_past_certifying_are_never_ok(shift):
    draws = autoregression((4, 500, 2))
    draws[0, :, 1] += shift
    assert cannot_certify(draws) == (shift >= 1)
    assert not (cannot_certify(draws) and judge(a=draws).verdict == "ok")


def test_a_network_is_described_by_its_predictions():
    result = judge(on_predictions=True, prediction=autoregression((4, 50, 2)))
    assert "of the predictions" in result.reasons[-1]
