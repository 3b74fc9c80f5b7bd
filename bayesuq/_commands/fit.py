"""`bayesuq fit`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from bayesuq._commands.inputs import check_output, prepare_table
from bayesuq._commands.saved_fit import save_fit
from bayesuq._commands.settings import Modelling, Reading
from bayesuq._commands.target import inspect_target, parameter_names, with_group_labels
from bayesuq._commands.terminal import say, show_table
from bayesuq._fitted.fit import fit
from bayesuq._fitted.posterior import fit_state
from bayesuq._methods.registry import resolve_method
from bayesuq._report.fit_page import save_fit_report
from bayesuq._report.formatting import number
from bayesuq._tabular.glm import GLM

_MAX_PER_SITE = 15
_SCALES = {"normal": "the target", "bernoulli": "the log odds", "categorical": "each class's logit"}


def run(
    reading: Reading,
    modelling: Modelling,
    *,
    out: Path,
    report: Path | None,
    method: str | None,
    calibration_fraction: float,
) -> None:
    check_output(out, (".nc",), reading.data)
    if report:
        check_output(report, (".html", ".htm"), reading.data, option="--report")
    chosen = resolve_method(method or modelling.sampler)
    prepared, _ = prepare_table(reading, modelling, 0.0, calibration_fraction)
    target = inspect_target(prepared)
    if target.refusal:
        say(f"Note: `bayesuq predict` will refuse this fit. {target.refusal}", "yellow")
    posterior = fit(
        prepared.model,
        prepared.parts["training"],
        chosen,
        seed=modelling.seed,
        target=target.site,
    )
    state = with_group_labels(prepared, fit_state(posterior))
    save_fit(out, state, prepared, target, reading.missing or "refuse")

    names, remark = parameter_names(prepared, state), ""
    draws = {site: posterior.draws[site] for site in state.latent_sites}
    if isinstance(prepared.model, GLM):
        draws = prepared.model.in_own_units(draws, prepared.encoder.steps)
        scale = _SCALES.get(prepared.model.likelihood, "the logarithm of the mean")
        remark = (
            f"Effects are on {scale}: per unit of a number, per day of a date, and against a "
            "column's commonest label. The intercept is for the average row."
        )
    # A network's weights mean nothing one by one.
    if state.require_model().treatment.interpret_parameters:
        show_table(["", "mean", "sd", "5%", "95%"], _summary(draws, names))
    if remark:
        say(remark)
    diagnostics = posterior.diagnostics
    say(f"Verdict on {posterior.method}: {diagnostics.verdict}.", "bold")
    if diagnostics.verdict == "unchecked":
        say("- No check can vouch for this method's draws. Judge it with `bayesuq compare`.")
    for note in diagnostics.notes:
        say(f"- {note}")
    if report:
        save_fit_report(state, report, _elements(draws, names) if remark else None, remark)
    say(f"Wrote {out} and {report}." if report else f"Wrote {out}.")


def _elements(
    sites: dict[str, np.ndarray], names: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, np.ndarray]]:
    for site, draws in sites.items():
        for position, index in enumerate(np.ndindex(draws.shape[1:])):
            name = names[site][position] if site in names else f"{site}{list(index) or ''}"
            # A column may be called what a site is.
            yield (f"{name} ({site})" if name in sites.keys() - {site} else name), draws[:, *index]


def _summary(
    sites: dict[str, np.ndarray], names: Mapping[str, Sequence[str]]
) -> Iterator[list[str]]:
    for site, draws in sites.items():
        for name, values in islice(_elements({site: draws}, names), _MAX_PER_SITE):
            figures = (values.mean(), values.std(), *np.quantile(values, (0.05, 0.95)))
            yield [name, *map(number, figures)]
        if draws[0].size > _MAX_PER_SITE:
            yield [f"... {draws[0].size - _MAX_PER_SITE:,} more"]
