"""Each fit's checks for the report, with ArviZ's summary and trace plot for Markov chains."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesuq._fitted.posterior import Posterior, fit_state
from bayesuq._report.figures import column, embedded, shown_elements
from bayesuq._report.formatting import number
from bayesuq._report.results import Results
from bayesuq._report.tables import TextTable, plain

_MAX_TRACES = 3
_CHAIN_COLORS = ("#0072B2", "#E69F00", "#CC79A7", "#56B4E9")


@dataclass
class FitDiagnostics:
    label: str
    verdict: str
    open: bool
    reasons: list[str]
    notes: tuple[str, ...] = ()
    tables: list[TextTable] = field(default_factory=list)
    trace: str = ""


def fit_diagnostics(results: Results, posteriors: Mapping[str, Posterior]) -> list[FitDiagnostics]:
    sections: list[FitDiagnostics] = []
    for label, row in results.on(results.tests[0]).to_dict("index").items():
        is_open = label == results.reference or row["verdict"] in ("bad", "failed")
        section = FitDiagnostics(
            label, row["verdict"], is_open, [row["reason"]] * bool(row["reason"])
        )
        sections.append(section)
        if label not in posteriors:
            continue
        posterior = posteriors[label]
        section.notes = posterior.diagnostics.notes
        checks = [
            (
                item.name,
                number(item.value, 4),
                f"{item.threshold:.4g}",
                "passed" if item.passed else "failed",
            )
            for item in posterior.diagnostics.checks
        ]
        if checks:
            section.tables.append(plain(("Check", "Value", "Threshold", "Result"), checks))
        # A network's weights never mix; its checks above are taken on its predictions.
        if (
            fit_state(posterior).draws.markov
            and not results.is_network
            and (chains := _chains(results, posterior))
        ):
            section.tables.append(chain_summary(chains))
            if not any(other.trace for other in sections):
                section.trace = trace_plot(dict(list(chains.items())[:_MAX_TRACES]))
    return sections


def _chains(results: Results, posterior: Posterior) -> dict[str, np.ndarray]:
    """(chains, draws) by name, for the parameters that the report draws."""
    if not results.describes(posterior.draws):
        return {}
    return {
        results.name(element): column(posterior.draws, element).reshape(
            fit_state(posterior).draws.num_chains, -1
        )
        for element in shown_elements(results, posterior.draws)
    }


def chain_summary(chains: dict[str, np.ndarray]) -> TextTable:
    from arviz_stats.base import array_stats

    values = np.stack(list(chains.values()))
    with np.errstate(all="ignore"):
        columns = {
            "Mean": (values.mean(axis=(1, 2)), 3),
            "Sd": (values.std(axis=(1, 2)), 3),
            "MCSE of the mean": (array_stats.mcse(values, method="mean"), 2),
            "Bulk ESS": (array_stats.ess(values, method="bulk"), 1),
            "Tail ESS": (array_stats.ess(values, method="tail", prob=(0.05, 0.95)), 1),
            "R-hat": (array_stats.rhat(values), 4),
        }
    rows = [
        (name, *(number(figures[place], digits) for figures, digits in columns.values()))
        for place, name in enumerate(chains)
    ]
    return plain(
        ("Parameter", *columns), rows, "ArviZ's statistics for the parameters drawn above."
    )


def trace_plot(chains: dict[str, np.ndarray]) -> str:
    import matplotlib.pyplot as plt
    import xarray
    from arviz_plots import plot_trace

    # Users' names could collide with ArviZ's dimensions, so they go on as titles afterwards.
    arrays = {f"v{place}": (("chain", "draw"), item) for place, item in enumerate(chains.values())}
    size = next(iter(chains.values())).shape
    group = xarray.Dataset(arrays, {"chain": np.arange(size[0]), "draw": np.arange(size[1])})
    with plt.ioff():
        collection: Any = plot_trace(
            xarray.DataTree.from_dict({"posterior": group}),
            backend="matplotlib",
            color=[_CHAIN_COLORS[chain % len(_CHAIN_COLORS)] for chain in range(size[0])],
            visuals={"trace": {"width": 0.5, "alpha": 0.7}},
            figure_kwargs={"figsize": (10, 2.4), "layout": "constrained"},
        )
    figure = collection.viz["figure"].item()
    try:
        for variable, name in zip(arrays, chains, strict=True):
            ax = collection.viz["plot"][variable].item()
            ax.set_title(name, fontsize=10)
            ax.set_xlabel("Draw", fontsize=10)
            ax.tick_params(labelsize=9)
            ax.spines[["top", "right"]].set_visible(False)
        return embedded(figure, "png")
    finally:
        plt.close(figure)
