"""What a comparison found, in sentences."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesuq import metrics
from bayesuq._report.formatting import number, seconds, with_error
from bayesuq._report.results import Results, paired_difference
from bayesuq._report.tolerances import (
    PARAMETERS,
    PREDICTIONS,
    joint_standing,
    predictions_converged,
    standing,
)

Row = Mapping[str, Any]

# Stricter than 5%, because every method and test set is a further chance of a false alarm.
_SIGNIFICANCE = 0.01
_STANDARD_ERRORS = 2.58
# Timings vary from run to run, so a smaller gain is no firm reason to leave the reference.
_CLEAR_SPEEDUP = 2


@dataclass(frozen=True)
class Findings:
    """The headline, a passage per label, and what the test rows say."""

    headline: str
    methods: dict[str, str]
    held_out: list[str]


def find(results: Results) -> Findings:
    rows = results.on(results.tests[0]).to_dict("index")
    held_out = []
    for test in results.tests:
        scored = [label for label in results.fits if (label, test) in results.rows]
        if scored:
            held_out.append(" ".join(_held_out(results, test, scored)))
    headline = _headline(results, rows)
    if len(results.tests) > 1 and results.reference and not doubt(results):
        headline += f" Predictions are judged on “{results.tests[0]}”."
    return Findings(
        headline,
        {label: " ".join(_method(results, label, rows)) for label in rows},
        held_out,
    )


def doubt(results: Results) -> str:
    """A warning to set wherever the reference is used, or nothing if it passed its checks."""
    if results.reference is None:
        return ""
    base = results.on(results.tests[0]).loc[results.reference]
    if (verdict := base["verdict"]) == "ok" or _predictions_decide(results, base):
        return ""
    if verdict == "failed":
        return f"The reference, {results.reference}, failed, so there are no distances to it."
    return (
        f"The reference, {results.reference}, is not known to have converged (its verdict is "
        f"{verdict}). Only where matches_predictions says so does a distance to it decide anything."
    )


def _predictions_decide(results: Results, base: Row) -> bool:
    """Whether the reference's row, `base`, is all that a network needs."""
    return results.is_network and predictions_converged(base)


def _predicts_alike(row: Row) -> str | None:
    """`None` if predictions were not compared. Older files have no such column."""
    measured = joint_standing(row, PREDICTIONS)
    return measured and row.get("matches_predictions", measured)


def listed(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"


def _verb(labels: Sequence[str], one: str, several: str) -> str:
    return f"{listed(labels)} {one if len(labels) == 1 else several}"


def _headline(results: Results, rows: dict[str, Row]) -> str:
    reference = results.reference
    if reference is None:
        passed = [label for label, row in rows.items() if row["verdict"] == "ok"]
        return "With no reference, each fit rests on its own checks: " + (
            f"{listed(passed)} passed." if passed else "none has the verdict ok."
        )
    base = rows[reference]
    if base["verdict"] == "failed":
        return f"The reference, {reference}, failed, so no method could be compared with it."
    if base["verdict"] != "ok" and _predictions_decide(results, base):
        matching = [label for label, row in rows.items() if _predicts_alike(row) == "yes"]
        return (
            f"The predictions of the reference, {reference}, have converged, and on a network they "
            f"decide.{_by_predictions(rows)} {_advice(reference, matching, [], rows)}"
        )
    if base["verdict"] != "ok":
        return (
            f"The reference, {reference}, is not known to have converged (its verdict is "
            f"{base['verdict']}), so no method can be said to match it in full."
        ) + _by_predictions(rows)
    others = {label: row for label, row in rows.items() if label != reference}
    if not others:
        return f"The reference, {reference}, passed its checks; no other method was given."
    matching = [label for label, row in others.items() if row["matches_reference"] == "yes"]
    if matching:
        judged = [
            word
            for word, names in (("parameters", PARAMETERS), ("predictions", PREDICTIONS))
            if all(joint_standing(rows[label], names) for label in matching)
        ]
        text = (
            f"{_verb(matching, 'matches', 'match')} the reference, {reference}, in "
            f"{' and '.join(judged) or 'what could be compared'}; {_cost(matching, rows, base)}."
        )
    elif all(row["matches_reference"] == "no" for row in others.values()):
        text = f"No method fully matches the reference, {reference}."
    else:
        text = f"No method was shown to match the reference, {reference}, in full."
    predicting = [
        label
        for label, row in others.items()
        if label not in matching and _predicts_alike(row) == "yes"
    ]
    if predicting:
        text += f" In predictions alone, {_verb(predicting, 'matches', 'match')} it"
        text += "." if matching else f"; {_cost(predicting, rows, base)}."
    return f"{text} {_advice(reference, matching, predicting, rows)}"


def _by_predictions(rows: dict[str, Row]) -> str:
    verbs = {"yes": ("matches it", "match it"), "no": ("differs from it", "differ from it")}
    found = [
        _verb(labels, *verbs[word])
        for word in verbs
        if (
            labels := [
                label for label, row in rows.items() if row.get("matches_predictions") == word
            ]
        )
    ]
    return f" In predictions alone, {', and '.join(found)}." if found else ""


def _advice(
    reference: str, matching: list[str], predicting: list[str], rows: dict[str, Row]
) -> str:
    def fastest(labels: list[str], speedup: float) -> str | None:
        limit = rows[reference]["seconds"] / speedup
        quick = [label for label in labels if rows[label]["seconds"] < limit]
        return min(quick, key=lambda label: rows[label]["seconds"], default=None)

    if best := fastest(matching, _CLEAR_SPEEDUP):
        return f"To save time, use {best}."
    if best := fastest(predicting, _CLEAR_SPEEDUP):
        return f"Use {reference}, or {best} if only predictions matter."
    if best := fastest(matching, 1):
        return f"Use {reference}, or {best} to save some time."
    return f"Use {reference}."


def _cost(labels: list[str], rows: dict[str, Row], base: Row) -> str:
    fastest = min(labels, key=lambda label: rows[label]["seconds"])
    who = f"the fastest, {fastest}," if len(labels) > 1 else "it"
    return f"{who} took {seconds(rows[fastest]['seconds'])} against {seconds(base['seconds'])}"


def _method(results: Results, label: str, rows: dict[str, Row]) -> list[str]:
    row = rows[label]
    if row["verdict"] == "failed":
        return [f"{label} failed. {row['reason']}"]
    cost = seconds(row["seconds"])
    if label == results.reference:
        if row["verdict"] == "ok":
            return [f"{label}, the reference, passed its checks and took {cost}."]
        if predictions_converged(row):
            converged = "Only its predictions have converged, as judged on the training rows."
            return [f"{label}, the reference, took {cost}. {converged}"]
        return [f"{label}, the reference, took {cost} and cannot be relied on. {row['reason']}"]
    is_timed = math.isfinite(row["seconds"])
    sentences = [f"{label} took {cost}." if is_timed else f"{label} was fitted elsewhere."]
    if rewrites := row.get("rewrites"):
        sentences.append(f"It did not run as the textbook method ({rewrites}).")
    if results.fits[label].num_draws == 1:
        sentences.append("It is a point estimate, with no uncertainty in the parameters.")
    if not all(results.fits[name].same_posterior for name in (label, results.reference) if name):
        sentences += ["It and the reference may not share a posterior."] * bool(results.reference)
        sentences += _predictions(row) if row.get("matches_predictions") in ("yes", "no") else []
    elif row.get("reference_verdict") == "ok":
        sentences += _parameters(results, label, row) + _predictions(row)
    elif row.get("matches_predictions") in ("yes", "no"):
        sentences += _predictions(row)
    elif row.get("reference_verdict") not in (None, "failed"):
        sentences.append("Its distances are to an unreliable reference, and decide nothing.")
    own = {"ok": "Its own checks passed.", "bad": "Its own checks failed."}
    sentences.append(own.get(row["verdict"], "Its own checks cannot vouch for it."))
    # Where the reference shows no fault, the method's own reason is all there is to go on.
    if row["verdict"] == "bad" and row.get("matches_reference") != "no":
        sentences.append(row["reason"])
    return sentences


def _parameters(results: Results, label: str, row: Row) -> list[str]:
    overall, fit = joint_standing(row, PARAMETERS), results.fits[label]
    if overall is None or fit.worst_mean is None or fit.worst_sd is None:
        return []
    if overall == "yes":
        return ["Its parameters match."]
    faults = []
    if standing(row, "mean_error") == overall:
        faults.append(
            f"the mean of {results.name(fit.worst_mean)} is {number(row['mean_error'], 2)} sds off "
            f"(noise floor {number(row['mean_error_floor'], 2)})"
        )
    if standing(row, "sd_ratio") == overall and fit.num_draws > 1:
        faults.append(
            f"the sd of {results.name(fit.worst_sd)} is {number(row['sd_ratio'], 3)} times the "
            f"reference's (too {'narrow' if row['sd_ratio'] < 1 else 'wide'})"
        )
    if not faults:
        return []
    if overall == "no":
        share = f"It gets {fit.num_wrong:,} of {fit.num_compared:,} parameters wrong"
        worst = "; at worst" if fit.num_wrong > 1 else ":"
        opening = share + worst if fit.num_draws > 1 else "At worst"
        return [f"{opening} {' and '.join(faults)}."]
    return [f"With {fit.num_draws:,} draws its parameters are undecided: {' and '.join(faults)}."]


def _predictions(row: Row) -> list[str]:
    overall = _predicts_alike(row)
    if overall is None:
        return []
    if overall == "yes":
        return ["Its predictions match."]
    name = next(name for name in PREDICTIONS if standing(row, name))
    value = number(row[name], 2)
    gap = f"W1 is {value} sds" if name == "relative_w1" else f"total variation is {value}"
    return [
        f"Its predictions {'differ' if overall == 'no' else 'are undecided'}: {gap} "
        f"(noise floor {number(row[f'{name}_floor'], 2)})."
    ]


def _held_out(results: Results, test: str, labels: list[str]) -> list[str]:
    table = results.on(test).loc[labels]
    values = {label: results.rows[label, test] for label in labels}
    count = len(values[labels[0]]["nll"])
    best = min(labels, key=lambda label: np.nan_to_num(table.loc[label, "nll"], nan=np.inf))
    noun = "row" if count == 1 else "rows"
    where = f"the {count:,} {noun} of “{test}”" if test else f"{count:,} test {noun}"
    score = with_error(table.loc[best, "nll"], table.loc[best, "nll_se"])
    sentences = [f"On {where}, the lowest NLL is that of {best}: {score} nats per row."]
    if test != results.tests[0] and (best, results.tests[0]) in results.rows:
        first = results.on(results.tests[0]).loc[best, "nll"]
        sentences.append(f"It had {number(first, 3)} on “{results.tests[0]}”.")
    worse = []
    for label in labels:
        gap, error = paired_difference("nll", values[label], values[best])
        if gap == np.inf or gap > _STANDARD_ERRORS * error:
            worse.append(f"{label} (by {with_error(gap, error)})")
    if worse:
        sentences.append(f"Worse by more than paired noise: {listed(worse)}.")
    elif len(labels) > 1:
        sentences.append("These rows cannot tell the other methods from it.")
    apart = [
        label
        for label, row in table.to_dict("index").items()
        if row.get("matches_predictions") == "no"
    ]
    if apart and test != results.tests[0]:
        sentences.append(f"Here the predictions of {listed(apart)} differ from the reference's.")
    faulty = [label for label in labels if table.loc[label, "calibration_p"] < _SIGNIFICANCE]
    sentences.append(
        f"The calibration test rejects {listed(faulty)} at the 1% level."
        if faulty
        else "The calibration test rejects no method at the 1% level."
    )
    return sentences + (
        _coverage(results.level, table, values) if "coverage" in values[best] else []
    )


def _coverage(level: float, table: Any, values: dict[str, dict[str, np.ndarray]]) -> list[str]:
    def span(name: str) -> str:
        low, high = f"{table[name].min():.0%}", f"{table[name].max():.0%}"
        return low if low == high else f"{low} to {high}"

    def short(name: str) -> list[str]:
        return [
            label
            for label, rows in values.items()
            if name in rows
            and metrics.coverage(rows[name], confidence=1 - _SIGNIFICANCE).upper < level
        ]

    text = f"Credible regions at {100 * level:g}% cover {span('coverage')}"
    if short("coverage"):
        text += f", too few for {listed(short('coverage'))}"
    if "conformal_coverage" in table and table["conformal_coverage"].notna().any():
        text += f"; conformal regions cover {span('conformal_coverage')}"
    sentences = [text + "."]
    if short("conformal_coverage"):
        sentences.append(
            f"Conformal regions fall short for {listed(short('conformal_coverage'))}: either "
            "these rows are unlike the calibration rows, which voids the guarantee, or those are "
            "too few."
        )
    else:
        num_rows = len(next(iter(values.values()))["coverage"])
        chance = 200 * np.sqrt(level * (1 - level) / num_rows)
        sentences.append(
            f"On {num_rows:,} test rows, chance alone moves a coverage by about {chance:.0f} "
            "points either way."
        )
    if "conformal_empty_rate" in table and table["conformal_empty_rate"].max() > 0:
        sentences.append(f"Of the conformal sets, {span('conformal_empty_rate')} are empty.")
    return sentences
