"""The HTML report: one file that needs nothing else."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.markers import MarkerStyle

from bayesuq._fitted.posterior import Posterior
from bayesuq._report import figures
from bayesuq._report.diagnostics import fit_diagnostics
from bayesuq._report.estimands import (
    estimand_findings,
    estimand_names,
    estimand_table,
    plot_estimand,
)
from bayesuq._report.findings import doubt, find
from bayesuq._report.fit_figures import drawn
from bayesuq._report.results import Results
from bayesuq._report.tables import result_tables
from bayesuq._report.templates import templates
from bayesuq.plots._style import document_style

_DASHES = {"-": "none", "--": "7 3", "-.": "8 2 2 2", ":": "2 2"}


def render_report(results: Results, posteriors: Mapping[str, Posterior]) -> str:
    draws = {label: fit.draws for label, fit in posteriors.items() if results.describes(fit.draws)}
    with document_style(results.fits):
        galleries = {
            "estimands": [
                (
                    estimand_table(results, name),
                    drawn(partial(plot_estimand, results, name), 5.6, 3),
                )
                for name in estimand_names(results)
            ],
            "costs": figures.cost_galleries(results),
            "marginals": figures.marginal_galleries(results, draws),
            "calibration": figures.calibration_galleries(results),
            "diagnostics": fit_diagnostics(results, posteriors),
        }
    page = templates().get_template("page.html.jinja")
    return page.render(
        title=results.presentation.title,
        findings=find(results),
        answers=estimand_findings(results),
        doubt=doubt(results),
        notes=results.notes,
        tables=result_tables(results),
        num_parameters=sum(int(np.prod(shape)) for shape in results.shapes.values()),
        has_reference=results.reference in draws,
        scaled=results.presentation.target_scale != 1,
        categorical="ece" in results.table,
        settings=_settings(results),
        dashes=_DASHES,
        marker=_marker_points,
        **galleries,
    )


def _settings(results: Results) -> list[tuple[str, str]]:
    shown = results.presentation
    classes = [("Classes", ", ".join(shown.class_names))] if shown.class_names else []
    fits = [(label, fit.settings) for label, fit in results.fits.items()]
    return [*shown.settings.items(), *classes, *fits, *results.settings.items()]


def _marker_points(name: str) -> str:
    """A Matplotlib marker as the corners of an SVG polygon."""
    marker = MarkerStyle(name)
    corners = 9 * marker.get_transform().transform(np.asarray(marker.get_path().vertices)[:-1])
    return " ".join(f"{x:.1f},{-y:.1f}" for x, y in corners)
