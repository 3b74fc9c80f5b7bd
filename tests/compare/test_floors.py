import numpy as np
import pytest
from scipy.signal import lfilter

from bayesuq._workbench.distances import ParameterYardstick


def trials(draw_reference, draw_method, count=60):
    """The mean distances of an exact method, and their mean floors."""
    random, found = np.random.default_rng(0), []
    for seed in range(count):
        yardstick = ParameterYardstick({"a": draw_reference(random)}, ["a"], seed)
        row = yardstick.measure({"a": draw_method(random)})[0]
        ratios = np.abs(np.log([row["sd_ratio"], row["sd_ratio_floor"]]))
        found.append([row["mean_error"], row["mean_error_floor"], *ratios])
    return np.mean(found, axis=0).reshape(2, 2).T


@pytest.mark.parametrize("num_draws", [40, 1000])
@pytest.mark.parametrize("law", ["standard_normal", "standard_cauchy", "lognormal"])
def test_an_exact_method_sits_at_its_floor(law, num_draws):
    distances, floors = trials(
        lambda random: getattr(random, law)(size=(1000, 5)),
        lambda random: getattr(random, law)(size=(num_draws, 5)),
    )
    np.testing.assert_allclose(distances, floors, rtol=0.3)
    assert num_draws < 1000 or floors.max() < 0.15


def test_the_floor_holds_a_chain_s_autocorrelation():
    def chain(random):
        return lfilter([0.19**0.5], [1, -0.9], random.normal(size=(2000, 5)), axis=0)

    np.testing.assert_allclose(*trials(chain, chain), rtol=0.25)


def test_constant_entries_are_skipped():
    draws = np.random.default_rng(0).normal(size=(400, 2, 2)) * np.tri(2)
    yardstick = ParameterYardstick({"a": draws}, ["a"], 0)
    row, details = yardstick.measure({"a": draws + np.array([[0, 0], [1, 0]])})
    assert (details["worst_mean"], details["num_wrong"], details["num_compared"]) == (
        ("a", 2),
        1,
        3,
    )
    assert row["mean_error"] == pytest.approx(1 / draws[:, 1, 0].std(ddof=1))
