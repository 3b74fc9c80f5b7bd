"""`load`: any file that bayesuq saved."""

import os
from importlib import import_module
from typing import Any

from bayesuq._errors import DataError
from bayesuq._fitted.posterior import read_posterior
from bayesuq._model.arguments import Model
from bayesuq._posterior.netcdf import open_tree

# A file names a kind, never a class, so it cannot make anything else run.
_KINDS = {
    "conformal": ("bayesuq._conformal.split", "SplitConformal"),
    "conformal_bayes": ("bayesuq._conformal.bayes", "ConformalBayes"),
    "jackknife_plus": ("bayesuq._conformal.jackknife", "JackknifePlus"),
    "recalibrated": ("bayesuq._conformal.recalibration", "Recalibrated"),
    "comparison": ("bayesuq._workbench.comparison", "Comparison"),
}


def load(path: str | os.PathLike[str], model: Model | None = None) -> Any:
    """Open a saved posterior, comparison or calibrated predictor. No code in the file is run.

    Args:
        path: The file.
        model: The model that was fitted. Without it there are draws and diagnostics, but no
            predictions.

    Raises:
        DataError: The model is not the one that was fitted, or the file is damaged or newer.

    Examples:
        >>> path = posterior.save("fit.nc")
        >>> loaded = bq.load("fit.nc", model)
        >>> np.allclose(loaded.predict(test).mean, posterior.predict(test).mean)
        True
    """
    kind, tree = open_tree(path)
    if kind not in (*_KINDS, "posterior"):
        raise DataError(f"{path} holds a {kind!r}, which needs a newer bayesuq. Upgrade it.")
    try:
        if kind == "posterior":
            return read_posterior(tree, model)
        module, name = _KINDS[kind]
        return getattr(import_module(module), name)._from_tree(tree, model)  # noqa: SLF001
    except KeyError as error:
        raise DataError(
            f"{path} lacks its entry {error}, so it has been edited or damaged. "
            "Restore it from a copy, or fit and save again."
        ) from error
