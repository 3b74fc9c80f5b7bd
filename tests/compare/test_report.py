import base64
import re
from html.parser import HTMLParser

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bayesuq as bq
from bayesuq._report.formatting import number, with_error
from bayesuq._report.presentation import Presentation
from tests.compare.cases import (
    CALIBRATION,
    TEST,
    TRAIN,
    Ball,
    Broken,
    Exact,
    classifier,
    classifier_rows,
    line,
)

ODD = "_<b>&$\\frac{$ 価格"


class Page(HTMLParser):
    def __init__(self, result, folder):
        super().__init__()
        self.tags, self.links, self.images, self.text = set(), [], {}, ""
        result.save_report(folder / "report.html")
        self.source = (folder / "report.html").read_text("utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        self.links += [attributes[name] for name in ("src", "href") if name in attributes]
        if tag == "img":
            self.images[attributes["alt"]] = base64.b64decode(attributes["src"].split(",")[1])

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def result():
    methods = {"same": Exact(), ODD: Exact(spread=0.3), "chains": Ball(markov=True), "x": Broken()}
    return bq.compare(line, TRAIN, TEST, methods, reference=Exact(), calibration_data=CALIBRATION)


def test_the_report_stands_alone_and_keeps_text_as_text(result, tmp_path):
    shown = result._presented(Presentation(title=ODD, parameter_names={"beta": [ODD, "draw"]}))
    before, figures = dict(matplotlib.rcParams), plt.get_fignums()
    page = Page(shown, tmp_path)
    assert (dict(matplotlib.rcParams), plt.get_fignums()) == (before, figures)
    assert all(link.startswith("data:") for link in page.links)
    assert not re.search(r"url\(|@import|https?:", page.source)
    assert not {"b", "script"} & page.tags
    assert all(text in page.text for text in shown.findings)
    assert page.text.index(shown.findings[0]) < page.text.index("Results")
    assert all(text in page.text for text in ("Bulk ESS", "numpyro 0.", "spread=0.3"))
    wanted = {"PIT", "Credible regions", "After conformal", "ArviZ trace plot of chains"}
    assert wanted <= set(page.images)
    assert "価格" in page.images[f"Posterior of {ODD}"].decode()


@pytest.mark.slow
def test_a_loaded_comparison_gives_the_same_report(result, tmp_path):
    shown = result._presented(Presentation(target_scale=3.0, settings={"File": "a.csv"}))
    shown.save(tmp_path / "result.nc")
    assert Page(bq.load(tmp_path / "result.nc"), tmp_path).text == Page(shown, tmp_path).text


@pytest.mark.long
def test_units_are_those_of_a_fit_to_the_unscaled_target():
    def scaled(x, y=None):
        beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
        numpyro.sample("obs", dist.Normal(100 * (beta[0] + beta[1] * x), 50), obs=y)

    def run(model, factor):
        train, test, held = ({**d, "y": factor * d["y"]} for d in (TRAIN, TEST, CALIBRATION))
        methods = {"moved": Exact(shift=2)}
        return bq.compare(model, train, test, methods, reference=Exact(), calibration_data=held)

    shown, direct = run(line, 1)._presented(Presentation(target_scale=100)), run(scaled, 100)
    pd.testing.assert_frame_equal(
        shown.table.drop(columns="seconds"), direct.table.drop(columns="seconds"), rtol=1e-4
    )
    pd.testing.assert_frame_equal(shown.differences(), direct.differences(), rtol=1e-4)


def test_an_unconverged_reference_is_flagged_wherever_it_is_used(tmp_path):
    with pytest.warns(bq.InferenceWarning):
        result = bq.compare(line, TRAIN, None, {"same": Exact()}, reference=Exact(passes=False))
    text = Page(result, tmp_path).text
    assert text.count("is not known to have converged") == 4
    assert "Its parameters match" not in text


def test_a_report_of_nothing_but_failures_says_why(tmp_path):
    with pytest.warns(bq.InferenceWarning):
        result = bq.compare(line, TRAIN, TEST, {"other": Broken()}, reference=Broken())
    assert "boom" in Page(result, tmp_path).text


def test_classes_get_a_reliability_diagram_each(tmp_path):
    tests = {"clean": classifier_rows(300, 1), "noisy": classifier_rows(300, 2)}
    result = bq.compare(classifier, classifier_rows(300, 0), tests, [Ball()], reference=None)
    page = Page(result, tmp_path)
    assert page.text.count("Ball: ECE") == 2


@pytest.mark.long
def test_many_parameters_and_methods_stay_a_short_page(tmp_path):
    def wide():
        numpyro.sample("theta", dist.Normal(0, 1).expand([600]))

    methods = {f"method {number}": Ball(centre=0.01 * number) for number in range(12)}
    result = bq.compare(wide, {}, None, methods, reference=Ball())
    assert result.table.matches_reference["method 0"] == "yes"
    assert result.table.matches_reference["method 11"] == "no"
    page = Page(result, tmp_path)
    assert "6 of 600 parameters" in page.text
    assert len(page.source) < 1_000_000


def test_draws_that_overflow_are_as_far_off_as_can_be(tmp_path):
    def scale():
        numpyro.sample("scale", dist.HalfCauchy(1))

    result = bq.compare(scale, methods={"wild": Ball(spread=500)}, reference=Ball())
    assert result.table.loc["wild", ["verdict", "matches_reference"]].tolist() == ["bad", "no"]
    assert "Posterior of scale" in Page(result, tmp_path).images


def test_a_missing_folder_is_a_clear_error(result, tmp_path):
    with pytest.raises(bq.DataError, match="Cannot write"):
        result.save_report(tmp_path / "absent" / "report.html")


def test_numbers_show_the_digits_that_their_errors_support():
    assert with_error(1234.567, 21.3) == "1,235 ± 21"
    assert with_error(-0.00001, 0.012) == "0.000 ± 0.012"
    assert with_error(175.2, 1e-15) == "175"
    assert with_error(np.inf, np.nan) == "∞"
    assert [number(value) for value in (0.012345, 3e-7, 0)] == ["0.0123", "3.00e-07", "0"]


def test_a_fit_that_is_too_narrow_is_not_drawn_as_the_better():
    table = pd.DataFrame(
        {"seconds": [1, 1], "mean_error": [0.01, 0.05], "sd_ratio": [1 / 6, 1.02]},
        ["narrow", "right"],
    )
    for error, expected in ((None, [5 / 6, 0.05]), ("sd_ratio", [6, 1.02])):
        ax = bq.plots.error_against_cost(table, error, ax=Figure().add_subplot())
        assert [line.get_ydata()[0] for line in ax.lines[:2]] == pytest.approx(expected)


def test_effects_have_the_fits_labels_in_the_report_and_the_plots(tmp_path):
    def grouped(group, y=None):
        with numpyro.plate("groups", 3):
            b = numpyro.sample("b", dist.Normal())
        numpyro.sample("obs", dist.Normal(b[group]), obs=y)

    data = {"group": np.tile(["1", "2", "3"], 4), "y": np.arange(12.0)}
    result = bq.compare(grouped, data, None, {"other": Ball()}, reference=Ball())
    page = Page(result, tmp_path)
    assert set(re.findall(r"b\[.\]", page.source)) == {"b[1]", "b[2]", "b[3]"}
    assert "Means and sds against seconds" in page.images
    (ax,) = bq.plots.marginals(result.posteriors, parameters=["b[3]"], ax=Figure().add_subplot())
    assert "b[3]" in (ax.get_title(), ax.get_xlabel())
    with pytest.raises(bq.DataError, match=r"has b\[1\], b\[2\], b\[3\]"):
        bq.plots.marginals(result.posteriors, parameters=["b[0]"])
