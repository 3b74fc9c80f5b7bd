"""The example models with their posteriordb data and reference draws.

model, data = load("kidiq")
errors, ratios = against_reference("kidiq", bq.fit(model, data).draws)
"""

from collections.abc import Callable, Mapping

import numpy as np

from benchmarks.datasets import posteriordb_data, reference_draws
from models import (
    ark,
    diamonds,
    earnings,
    eight_schools,
    gp_pois_regr,
    kidiq,
    kilpisjarvi,
    low_dim_gauss_mix,
    radon,
    wells,
)

REFERENCES = {
    "eight_schools": "eight_schools-eight_schools_noncentered",
    "kidiq": "kidiq-kidscore_momiq",
    "earnings": "earnings-logearn_interaction",
    "kilpisjarvi": "kilpisjarvi_mod-kilpisjarvi",
    "diamonds": "diamonds-diamonds",
    "ark": "arK-arK",
    "gp_pois_regr": "gp_pois_regr-gp_pois_regr",
    "low_dim_gauss_mix": "low_dim_gauss_mix-low_dim_gauss_mix",
}


def _pick(*names):
    return lambda raw: {name: raw[name] for name in names}


def _diamonds(raw):
    x = raw["X"][:, 1:]
    return {"x": x - x.mean(axis=0), "y": raw["Y"]}


def _lagged(raw):
    y, order = raw["y"], raw["K"]
    lags = [y[order - lag : -lag] for lag in range(1, order + 1)]
    return {"lags": np.column_stack(lags), "y": y[order:]}


def _radon(raw):
    return {
        "county": raw["county_idx"] - 1,
        "floor": raw["floor_measure"],
        "log_radon": raw["log_radon"],
        "J": raw["J"],
    }


def _wells(raw):
    inputs = [raw[name] for name in ("dist", "arsenic", "educ", "assoc")]
    return {"x": np.column_stack(inputs), "switched": raw["switched"]}


# name: (model, posteriordb's data set, from that data set to the model's arguments)
POSTERIORS = {
    "eight_schools": (eight_schools.model, "eight_schools", _pick("sigma", "y")),
    "kidiq": (kidiq.model, "kidiq", _pick("mom_iq", "kid_score")),
    "earnings": (earnings.model, "earnings", _pick("height", "male", "earn")),
    "kilpisjarvi": (
        kilpisjarvi.model,
        "kilpisjarvi_mod",
        _pick("x", "y", "pmualpha", "psalpha", "pmubeta", "psbeta"),
    ),
    "diamonds": (diamonds.model, "diamonds", _diamonds),
    "ark": (ark.model, "arK", _lagged),
    "gp_pois_regr": (gp_pois_regr.model, "gp_pois_regr", _pick("x", "k")),
    "low_dim_gauss_mix": (low_dim_gauss_mix.model, "low_dim_gauss_mix", _pick("N", "y")),
    "radon": (radon.model, "radon_mn", _radon),
    "radon_centred": (radon.centred, "radon_mn", _radon),
    "wells": (wells.model, "wells_data", _wells),
}


def load(name: str) -> tuple[Callable, dict]:
    """A model and its arguments."""
    model, source, prepare = POSTERIORS[name]
    return model, prepare(posteriordb_data(source))


def reference(name: str) -> dict[str, np.ndarray]:
    """Stan's draws by the model's site names, shaped like `Posterior.draws`: (10000, ...)."""
    columns: dict[str, list[np.ndarray]] = {}
    flat = reference_draws(REFERENCES[name])
    for label, chains in flat.items():
        columns.setdefault(label.partition("[")[0], []).append(chains.ravel())
    return {
        site: values[0] if site in flat else np.column_stack(values)
        for site, values in columns.items()
    }


def against_reference(name: str, draws: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each parameter's error of the mean, in reference sds, and its sd over the reference's."""
    truth = reference(name)
    theirs = np.column_stack(list(truth.values()))
    ours = np.column_stack([draws[site] for site in truth])
    spread = theirs.std(axis=0)
    return np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) / spread, ours.std(axis=0) / spread
