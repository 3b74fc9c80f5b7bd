"""The file between `fit` and `predict`: a posterior's, with its encoder and calibration rows."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from bayesuq._commands.target import Target
from bayesuq._errors import DataError
from bayesuq._fitted.posterior import Posterior, read_posterior
from bayesuq._posterior.format_v1 import from_tree, to_tree
from bayesuq._posterior.netcdf import open_tree, save_tree
from bayesuq._posterior.record import FitState
from bayesuq._tabular.encoder import Encoder
from bayesuq._tabular.preparing import Prepared, rebuild_model


@dataclass(frozen=True)
class SavedFit:
    """What `predict` needs. `missing` is the choice that `fit` was given for missing values."""

    posterior: Posterior
    encoder: Encoder
    target: Target
    calibration: dict[str, Any]
    missing: str


def save_fit(path: Path, state: FitState, prepared: Prepared, target: Target, missing: str) -> None:
    record = {
        "model": prepared.recipe,
        "encoder": prepared.encoder.to_json(),
        "target": asdict(target),
        "missing": missing,
    }
    tree = to_tree(replace(state, extras={"table": record}))
    tree["calibration_data"] = xarray.Dataset(
        {
            name: (("calibration_row", "encoded_column")[: np.ndim(value)], value)
            for name, value in prepared.parts.get("calibration", {}).items()
        }
    )
    save_tree(tree, path, "posterior")


def load_fit(path: Path, model: str | None) -> SavedFit:
    kind, tree = open_tree(path)
    record = from_tree(tree, None).extras.get("table") if kind == "posterior" else None
    if record is None:
        raise DataError(
            f"{path} was saved from Python, so it does not say how to read a table. "
            "Use bq.load, or fit with `bayesuq fit`."
        )
    calibration = {
        str(name): array.values if array.ndim else array.item()
        for name, array in tree["calibration_data"].data_vars.items()
    }
    return SavedFit(
        read_posterior(tree, rebuild_model(record["model"], model)),
        Encoder.from_json(record["encoder"]),
        Target(**record["target"]),
        calibration,
        record["missing"],
    )
