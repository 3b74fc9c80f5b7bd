"""Other libraries' predictors, and test sets without a target."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import bayesuq as bq
from tests.compare.cases import TEST, TRAIN, MustNotRun, classifier, classifier_rows, line

ROWS = [classifier_rows(200, seed) for seed in range(3)]


class Scikit:
    def __init__(self, output="predict_proba"):
        fitted = LogisticRegression().fit(ROWS[0]["x"][:, None], ROWS[0]["y"])
        self.output = lambda x: getattr(fitted, output)(x[:, None])

    def predict(self, data):
        return SimpleNamespace(kind="categorical", probs=self.output(data["x"]))

    def observed(self, data):
        return data["y"]


@pytest.mark.long
def test_outside_predictors_and_unlabelled_sets_are_scored_saved_and_reported(tmp_path):
    train, held_out, test = ROWS
    far, outside = {"x": 0.2 * test["x"]}, Scikit()
    methods = ["laplace", outside, bq.recalibrate(outside, held_out)]
    result = bq.compare(classifier, train, {"near": test, "far": far}, methods, reference="laplace")
    table = result.table
    probs = outside.output(test["x"])
    assert table["nll"]["Scikit", "near"] == pytest.approx(metrics.log_loss(test["y"], probs))
    assert np.isfinite(table["nll"]["Scikit_recalibrated", "near"])
    assert table["nll"].xs("far", level="test").isna().all()

    is_far, both = np.repeat([0, 1], 200), {"x": np.concatenate([test["x"], far["x"]])}
    entropies = stats.entropy(outside.output(both["x"]), axis=1)
    expected = metrics.roc_auc_score(is_far, entropies)
    assert table["ood_auroc_total"]["Scikit", "far"] == pytest.approx(expected)
    doubts = result.posteriors["laplace"].predict(both).epistemic_entropy
    expected = metrics.roc_auc_score(is_far, doubts)
    assert table["ood_auroc"]["laplace", "far"] == pytest.approx(expected)

    result.save(tmp_path / "comparison.nc")
    bq.load(tmp_path / "comparison.nc", classifier).save_report(tmp_path / "report.html")
    assert "Scikit_recalibrated" in (tmp_path / "report.html").read_text("utf-8")


def test_what_cannot_be_scored_is_named_before_any_fit():
    with pytest.raises(bq.DataError, match=r"'Scikit' cannot be scored.*logits"):
        bq.compare(classifier, *ROWS[:2], [Scikit("predict_log_proba")], reference=MustNotRun())
    with pytest.raises(bq.DataError, match="rows that recalibrate used"):
        bq.conformalize(bq.recalibrate(Scikit(), ROWS[1]), ROWS[1])
    with pytest.raises(bq.DataError, match="reference needs draws"):
        bq.compare(classifier, *ROWS[:2], reference=Scikit())
    with pytest.raises(bq.DataError, match="no `observed`"):
        bq.compare(classifier, *ROWS[:2], [LogisticRegression()])
    points = SimpleNamespace(
        predict=lambda data: SimpleNamespace(kind="continuous", mean=np.zeros(len(data["y"]))),
        observed=lambda data: data["y"],
    )
    with pytest.raises(bq.DataError, match="NLL needs the predictive's `log_prob`"):
        bq.compare(line, TRAIN, TEST, {"points": points}, reference=MustNotRun())
