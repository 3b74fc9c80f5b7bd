"""`bayesuq fit`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bayesuq._commands.inputs import check_output, prepare_table
from bayesuq._commands.saved_fit import save_fit
from bayesuq._commands.settings import Modelling, Reading
from bayesuq._commands.target import inspect_target, parameter_names
from bayesuq._commands.terminal import say, show_table
from bayesuq._methods.registry import resolve_method
from bayesuq._posterior.fit import fit
from bayesuq._posterior.posterior import fit_state
from bayesuq._report.formatting import number
from bayesuq._tabular.glm import GLM

_MAX_PER_SITE = 15
_SCALES = {"normal": "the target", "bernoulli": "the log odds", "categorical": "each class's logit"}


def run(
    reading: Reading,
    modelling: Modelling,
    *,
    out: Path,
    method: str | None,
    calibration_fraction: float,
) -> None:
    check_output(out, (".nc",), reading.data)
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
    save_fit(out, posterior, prepared, target, reading.missing or "refuse")

    draws = {site: posterior.draws[site] for site in fit_state(posterior).latent_sites}
    if isinstance(prepared.model, GLM):
        draws = prepared.model.in_own_units(draws, prepared.encoder.steps)
    # A network's weights mean nothing one by one.
    if fit_state(posterior).require_model().treatment.interpret_parameters:
        show_table(["", "mean", "sd", "5%", "95%"], _summary(draws, parameter_names(prepared)))
    if isinstance(prepared.model, GLM):
        scale = _SCALES.get(prepared.model.likelihood, "the logarithm of the mean")
        say(
            f"Effects are on {scale}: per unit of a number, per day of a date, and against a "
            "column's commonest label. The intercept is for the average row."
        )
    diagnostics = posterior.diagnostics
    say(f"Verdict on {posterior.method}: {diagnostics.verdict}.", "bold")
    if diagnostics.verdict == "unchecked":
        say("- No check can vouch for this method's draws. Judge it with `bayesuq compare`.")
    for note in diagnostics.notes:
        say(f"- {note}")
    say(f"Wrote {out}.")


def _summary(sites: dict[str, np.ndarray], names: dict[str, list[str]]) -> Iterator[list[str]]:
    for site, draws in sites.items():
        for position, index in enumerate(np.ndindex(draws.shape[1:])):
            if position == _MAX_PER_SITE:
                yield [f"... {draws[0].size - position:,} more"]
                break
            values = draws[(slice(None), *index)]
            name = names[site][position] if site in names else f"{site}{list(index) or ''}"
            figures = (values.mean(), values.std(), *np.quantile(values, (0.05, 0.95)))
            yield [name, *map(number, figures)]
