"""The result of `compare`."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bayesuq._conformal.recalibration import Recalibrated, fitted_tree, posterior_of, read_fitted
from bayesuq._errors import DataError
from bayesuq._fitted.posterior import Posterior, fit_state
from bayesuq._posterior.netcdf import save_tree, writing
from bayesuq._report.estimands import estimand_findings, estimates_table, plot_estimand
from bayesuq._report.findings import find
from bayesuq._report.formatting import display_table
from bayesuq._report.presentation import Presentation, labelled_elements
from bayesuq._report.results import PAIRED, Element, FitRecord, Results, paired_difference

if TYPE_CHECKING:
    import pandas as pd
    import xarray
    from matplotlib.axes import Axes

Fitted = Posterior | Recalibrated


class Comparison:
    """Several methods on one model, against a reference and on held-out rows. Made by `compare`.

    Attributes:
        table: A pandas DataFrame with a row per label, the reference first. With named test sets
            its index is (method, test).
        posteriors: Each label's fit, except for those that failed and other libraries' predictors.
        estimates: The summary of each of `estimands`, indexed by (estimand, method, row).

    Examples:
        >>> result = bq.compare(model, train, test, ["map"], reference=posterior)
        >>> result.table["verdict"].to_dict()
        {'laplace': 'ok', 'map': 'unchecked'}
        >>> path = result.save_report("report.html")
    """

    def __init__(
        self, results: Results, posteriors: Mapping[str, Fitted], foreign: frozenset[str]
    ) -> None:
        own = [item for label, item in posteriors.items() if label not in foreign]
        self._results = _with_labels(results, own)
        # Labels whose posterior was fitted with another model than the comparison's.
        self._foreign = foreign
        self.posteriors = dict(posteriors)
        self.table = self._indexed(results.in_units(results.table))
        self.estimates = estimates_table(results)

    @property
    def findings(self) -> list[str]:
        """In plain words: the headline, each method, each estimand, the test rows."""
        found = find(self._results)
        rest = [*estimand_findings(self._results), *found.held_out, *self._results.notes]
        return [found.headline, *found.methods.values(), *rest]

    def plot_estimand(self, name: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Each method's mean and interval for one of `estimands`, by default the first.

        Of a long estimate, up to 20 evenly spaced rows are shown.
        """
        return plot_estimand(self._results, name, ax)

    def differences(self, baseline: str | None = None) -> pd.DataFrame:
        """Each method's scores minus the baseline's, with standard errors paired by test row.

        Args:
            baseline: A label. By default the reference, or else the first method that was scored.

        Returns:
            A table indexed like `table`, with `nll`, `rmse` and `crps`, or `nll`, `accuracy` and
            `brier`, and `*_se` beside each.
        """
        import pandas as pd

        rows = self._results.rows
        scored = list(dict.fromkeys(label for label, _ in rows))
        baseline = self._results.baseline if baseline is None else baseline
        if baseline is None or baseline not in scored:
            raise DataError(
                f"baseline must be a label that was scored on test rows, one of {scored}; got "
                f"{baseline!r}."
            )
        records = []
        for label, test in self._results.table.index:
            record: dict[str, float] = {}
            for name in PAIRED:
                if name in rows.get((label, test), ()) and name in rows.get((baseline, test), ()):
                    pair = paired_difference(name, rows[label, test], rows[baseline, test])
                    record[f"{name}_diff"], record[f"{name}_diff_se"] = pair
            records.append(record)
        table = self._results.in_units(pd.DataFrame(records, self._results.table.index))
        return self._indexed(table.rename(columns=lambda name: name.replace("_diff", "")))

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the report: one HTML file that loads nothing from elsewhere."""
        from bayesuq._report.page import render_report

        posteriors = {label: posterior_of(item) for label, item in self.posteriors.items()}
        with writing(path) as temporary:
            temporary.write_text(render_report(self._results, posteriors), encoding="utf-8")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `bq.load`. It holds every posterior, so the training data too."""
        save_tree(self._to_tree(), path, "comparison")

    def __repr__(self) -> str:
        table = display_table(self.table).to_string()
        return "\n".join([self.findings[0], table, *estimand_findings(self._results)])

    def _repr_html_(self) -> str:
        headline, *rest = (html.escape(text) for text in self.findings)
        items = "".join(f"<li>{text}</li>" for text in rest)
        # The classes keep a notebook's MathJax away from dollar signs in users' names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><strong>{headline}</strong></p>'
            f"{display_table(self.table).to_html()}<ul>{items}</ul></div>"
        )

    def _presented(self, presentation: Presentation) -> Self:
        """The same comparison under a caller's names and units."""
        results = replace(self._results, presentation=presentation)
        return type(self)(results, self.posteriors, self._foreign)

    def _indexed(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.droplevel("test") if self._results.tests == [""] else table

    def _to_tree(self) -> xarray.DataTree:
        import xarray

        results = self._results
        record = {
            "columns": list(results.table.columns),
            "fits": {label: asdict(fit) for label, fit in results.fits.items()},
            "rows": list(results.rows),
            "recalibrated": {
                label: isinstance(item, Recalibrated) for label, item in self.posteriors.items()
            },
            "foreign": sorted(self._foreign),
            "estimates": results.estimates,
            "presentation": asdict(results.presentation),
            **{
                name: getattr(results, name)
                for name in ("reference", "level", "is_network", "shapes", "notes", "settings")
            },
        }
        flat = results.table.reset_index()
        # Labels are the user's text, so groups are numbered instead.
        groups = {"table": xarray.Dataset({name: ("row", flat[name].tolist()) for name in flat})}
        for number, arrays in enumerate(results.rows.values()):
            groups[f"rows/{number}"] = xarray.Dataset(
                {
                    name: (("row", *(f"{name}_{axis}" for axis in range(1, array.ndim))), array)
                    for name, array in arrays.items()
                }
            )
        tree = xarray.DataTree.from_dict(groups)
        for number, item in enumerate(self.posteriors.values()):
            tree[f"posteriors/{number}"] = fitted_tree(item)
        tree.attrs["comparison"] = json.dumps(record)
        return tree

    @classmethod
    def _from_tree(cls, tree: xarray.DataTree, model: Any) -> Self:
        import pandas as pd

        record = json.loads(tree.attrs["comparison"])
        names = ["method", "test", *record["columns"]]
        table = pd.DataFrame({name: tree["table"].dataset[name].values.tolist() for name in names})
        fits = {}
        for label, fit in record["fits"].items():
            worst = {name: fit[name] and Element(*fit[name]) for name in ("worst_mean", "worst_sd")}
            fits[label] = FitRecord(**fit | worst)
        rows = {
            (label, test): {
                str(name): np.asarray(array) for name, array in tree[f"rows/{number}"].items()
            }
            for number, (label, test) in enumerate(record["rows"])
        }
        results = Results(
            table.set_index(["method", "test"]),
            fits,
            rows,
            record["reference"],
            record["level"],
            record["is_network"],
            {site: tuple(shape) for site, shape in record["shapes"].items()},
            tuple(record["notes"]),
            record["settings"],
            Presentation(**record["presentation"]),
            tuple(record.get("estimates", ())),
        )
        posteriors: dict[str, Fitted] = {}
        for number, (label, recalibrated) in enumerate(record["recalibrated"].items()):
            own_model = None if label in record["foreign"] else model
            posteriors[label] = read_fitted(
                tree.children["posteriors"].children[str(number)],
                own_model,
                recalibrated=recalibrated,
            )
        return cls(results, posteriors, frozenset(record["foreign"]))


def _with_labels(results: Results, fits: list[Fitted]) -> Results:
    """The results with each labelled site's elements named as the fits name them."""
    names = dict(results.presentation.parameter_names)
    for state in (fit_state(posterior_of(item)) for item in fits):
        if state.dimensions.labels and results.describes(state.values):
            names = labelled_elements(state.dimensions, results.shapes) | names
            break
    return replace(results, presentation=replace(results.presentation, parameter_names=names))


def presented(comparison: Comparison, presentation: Presentation) -> Comparison:
    return comparison._presented(presentation)  # noqa: SLF001 (the one way in)
