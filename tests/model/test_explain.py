import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bayesuq as bq
from tests.series.fixed import fixed

Y = np.linspace(0, 1, 12)
RING = np.roll(np.eye(12), 1, 0) + np.roll(np.eye(12), -1, 0)


def hierarchy(g, y=None):
    sd = numpyro.sample("sd", dist.HalfNormal())
    with numpyro.plate("groups", 3):
        a = numpyro.sample("<a>", dist.Normal(0, sd))
    numpyro.sample("obs", dist.Normal(a[g]), obs=y)


def series(y):
    numpyro.sample("obs", dist.Normal(numpyro.sample("a", dist.Normal()) * y[:-1]), obs=y[1:])


def field(y):
    numpyro.sample("obs", dist.Normal(numpyro.sample("a", dist.CAR(0.0, 0.5, 1.0, RING))), obs=y)


@pytest.mark.long
def test_a_hierarchy_is_explained_in_the_words_of_its_fit():
    data = {"g": list("abc") * 4, "y": Y}
    explanation = bq.explain(hierarchy, data)
    table = explanation.table
    assert table.loc["groups", "finding"] == "'<a>' has 3 members."
    assert table.loc[["integrate out", "centre"], "status"].tolist() == ["applies", "declined"]
    assert set(table.loc[["fit", "predict", "forecast", "loo"], "status"]) == {"works"}
    assert "&lt;a&gt;" in explanation._repr_html_()
    assert table.loc["integrate out", "finding"] in repr(explanation)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "refused", "works"), [(series, "predict", "forecast"), (field, "forecast", "predict")]
)
def test_a_refusal_is_foretold_word_for_word(model, refused, works):
    table = bq.explain(model, {"y": Y}).table
    with pytest.raises(bq.UnsupportedModelError) as caught:
        getattr(fixed(model, {"y": Y}), refused)({"y": Y[:3]})
    assert table.loc[refused, "finding"] == str(caught.value)
    assert table.loc[[refused, works, "loo"], "status"].tolist() == ["refused", "works", "works"]
