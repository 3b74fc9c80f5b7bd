"""`bq.MLP` at its defaults beside scikit-learn's `MLPClassifier`: the test NLL on ten splits."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn import datasets, metrics
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bayesuq as bq

SPLITS = {"iris": 10, "wine": 10, "breast_cancer": 10, "digits": 3}
PEER = "MLPClassifier"


def run() -> Iterator[dict]:
    warnings.simplefilter("ignore", bq.InferenceWarning)
    for name, count in SPLITS.items():
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        for split in range(count):
            x_train, x_test, y_train, y_test = train_test_split(
                x, y, test_size=0.25, random_state=split, stratify=y
            )
            # Its default of 200 epochs ends before it has converged on the small sets.
            peer = make_pipeline(StandardScaler(), MLPClassifier(max_iter=2000, random_state=split))
            probs = {PEER: peer.fit(x_train, y_train).predict_proba(x_test)}
            model, train = bq.MLP(num_classes=len(np.unique(y))), {"x": x_train, "y": y_train}
            for method in ("map", "deep_ensemble"):
                posterior = bq.fit(model, train, method, seed=split, progress=False)
                probs[method] = posterior.predict({"x": x_test}).probs
            scores = {label: metrics.log_loss(y_test, each) for label, each in probs.items()}
            yield {"data": name, "split": split, **scores}


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    scores = table.set_index("data").drop(columns="split")
    gaps = scores.drop(columns=PEER).sub(scores[PEER], axis=0)
    errors = gaps.groupby("data", sort=False).sem().add_suffix(", se of the gap")
    yield scores.groupby("data", sort=False).mean().join(errors)
