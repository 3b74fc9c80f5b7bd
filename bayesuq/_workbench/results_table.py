"""From fits to a comparison's `Results`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bayesuq._conformal.recalibration import posterior_of
from bayesuq._fitted.posterior import fit_state
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._report.columns import COMPARISON_ORDER, with_errors
from bayesuq._report.results import FitRecord, Results, has_sites, paired_difference
from bayesuq._report.tolerances import matches_predictions, matches_reference
from bayesuq._workbench.candidates import is_outside
from bayesuq._workbench.comparison import Fitted
from bayesuq._workbench.distances import Likeness, Yardstick, unmixed_chains
from bayesuq._workbench.scorer import Scorer

_OUTSIDE = "unchecked", "It is another library's predictor, so only its held-out scores are known."


def tabulate(
    bound: BoundModel,
    scorer: Scorer,
    fits: Mapping[str, Fitted | str],
    reference: str | None,
    records: dict[str, FitRecord],
    settings: dict[str, str],
) -> Results:
    """Score and measure each label's fit, or note why it failed. The reference comes first."""
    import pandas as pd

    held_out, notes = scorer.held_out, list(scorer.held_out.notes)
    shapes, is_network = _shapes(bound, fits), not bound.treatment.interpret_parameters
    table: dict[tuple[str, str], dict[str, Any]] = {}
    rows: dict[Any, Any] = {}
    yardstick = None
    with bar("scoring", len(fits)) as advance:
        for label, fitted in fits.items():
            advance(1)
            own: dict[str, dict[str, Any]] = {test: {} for test in held_out.names}
            table |= {(label, test): columns for test, columns in own.items()}
            for columns in own.values():
                columns |= _status(fitted)
                columns |= dict.fromkeys(("mean_error", "sd_ratio") if reference else (), np.nan)
            if isinstance(fitted, str):
                continue
            card = scorer.score(label, fitted)
            notes += [f"{label}: {note}" for note in card.notes]
            for test, reason in card.failures.items():
                own[test] |= {"verdict": "failed", "prediction_verdict": "failed", "reason": reason}
            for test, scores in card.tests.items():
                own[test] |= scores.columns
                rows |= {(label, test): scores.rows} if scores.rows else {}
                notes += held_out.reuse_notes(fitted, test)
            for test, columns in card.unlabelled.items():
                own[test] |= columns
            if is_outside(fitted):
                for test, columns in _outside_distances(card, yardstick).items():
                    own[test] |= columns
                continue
            state = fit_state(posterior_of(fitted))
            is_alike = has_sites(state.values, shapes) and not is_network
            likeness = Likeness(
                len(state.draws.positions),
                {site: state.values[site] for site in shapes if is_alike},
                {test: scores.outline for test, scores in card.tests.items()},
                unmixed_chains(state),
            )
            if label == reference:
                yardstick = Yardstick(likeness, fitted, held_out, scorer.seed)
                notes += yardstick.notes + [_network_note(scorer)] * is_network
            distances, details = yardstick.measure(likeness) if yardstick else ({}, {})
            for test, columns in distances.items():
                own[test] |= columns
            if reference and not records[label].same_posterior:
                notes.append(_other_posterior_note(label, records[label]))
            if yardstick and not (is_alike or is_network):
                notes.append(f"{label} has other parameters than the model; none are compared.")
            details = {} if label == reference else details
            records[label] = replace(records[label], num_draws=likeness.num_draws, **details)
    _relate(table, rows, records, reference)
    index = pd.MultiIndex.from_tuples(list(table), names=["method", "test"])
    frame = pd.DataFrame(list(table.values()), index)
    names = ["verdict", "prediction_verdict", *with_errors(COMPARISON_ORDER)]
    names += ["reference_verdict", "reason"]
    if not frame["rewrites"].map(bool).any():
        names.remove("rewrites")
    return Results(
        frame[[name for name in names if name in frame]],
        records,
        rows,
        reference,
        scorer.level,
        is_network,
        shapes,
        tuple(dict.fromkeys(notes)),
        settings,
    )


def _outside_distances(card: Any, yardstick: Yardstick | None) -> dict[str, dict[str, float]]:
    """Of its predictions as they stand, wherever it gives whole distributions."""
    outlines = {t: each.outline for t, each in card.tests.items() if hasattr(each, "outline")}
    return yardstick.measure(Likeness(1, {}, outlines))[0] if yardstick else {}


def _status(fitted: Fitted | str) -> dict[str, Any]:
    if isinstance(fitted, str) or is_outside(fitted):
        verdict, reason = ("failed", fitted) if isinstance(fitted, str) else _OUTSIDE
        verdicts = dict.fromkeys(("verdict", "prediction_verdict"), verdict)
        return verdicts | {"rewrites": "", "seconds": np.nan, "reason": reason}
    posterior = posterior_of(fitted)
    return {
        "verdict": posterior.diagnostics.verdict,
        "prediction_verdict": posterior.diagnostics.prediction_verdict,
        "rewrites": str(posterior.info.get("rewrites", "")),
        "seconds": posterior.seconds,
        "reason": " ".join(posterior.diagnostics.reasons),
    }


def _shapes(bound: BoundModel, fits: Mapping[str, Fitted | str]) -> dict[str, tuple[int, ...]]:
    """The model's latent sites, with their constrained shapes, from the first fit with all."""
    own = (fit for fit in fits.values() if not (isinstance(fit, str) or is_outside(fit)))
    for draws in (posterior_of(fit).draws for fit in own):
        if all(site in draws for site in bound.layout):
            return {site: draws[site].shape[1:] for site in bound.layout}
    return {}


def _other_posterior_note(label: str, record: FitRecord) -> str:
    how = (
        "cannot be shown to be a fit of this model to these data"
        if record.same_posterior is None
        else "was fitted to other data, or under another prior or likelihood"
    )
    return f"{label} {how}, so a distance between it and another fit is no fault of a method."


def _network_note(scorer: Scorer) -> str:
    return (
        "The model is a network: many settings of its weights give the same function, so they are "
        "not compared, and predictions decide."
    ) + " Pass test rows to compare those." * (not scorer.held_out.tests)


def _relate(
    table: dict[tuple[str, str], dict[str, Any]],
    rows: Any,
    records: dict[str, FitRecord],
    reference: str | None,
) -> None:
    """Add the columns that set one row against another."""
    baseline = next((label for label, _ in rows), "")
    for (label, test), columns in table.items():
        if (label, test) in rows and (baseline, test) in rows:
            pair = paired_difference("nll", rows[label, test], rows[baseline, test])
            columns["nll_diff"], columns["nll_diff_se"] = pair
        if reference is not None:
            columns["reference_verdict"] = table[reference, test]["verdict"]
            is_fair = records[label].same_posterior and records[reference].same_posterior
            word = matches_reference(columns) if is_fair else "undecided"
            columns["matches_reference"] = "" if label == reference else word
            # A predictor from elsewhere claims no posterior, so its predictions are all there is.
            is_fair = is_fair or (
                columns["reason"] == _OUTSIDE[1] and records[reference].same_posterior
            )
            word = matches_predictions(columns, table[reference, test]) if is_fair else "undecided"
            columns["matches_predictions"] = "" if label == reference else word
