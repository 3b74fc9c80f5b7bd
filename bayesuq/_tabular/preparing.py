"""From a table to a model and its training, calibration and test data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from bayesuq._errors import DataError
from bayesuq._seeds import derive_key, generator
from bayesuq._tabular.columns import Column, parse
from bayesuq._tabular.encoder import Encoder, Feature, natural_order
from bayesuq._tabular.glm import GLM, Likelihood, glm_for, holds_classes, numeric_likelihood
from bayesuq._tabular.mlp import MLP
from bayesuq._tabular.selection import (
    check_target,
    complete_rows,
    input_columns,
    refuse_totals,
    refuse_unsorted_dates,
)
from bayesuq._tabular.table import Table, listing
from bayesuq._tabular.user_model import Roles, assign_roles, load_model, refuse_unranked_labels

READY_MODELS = {"glm": GLM, "mlp": MLP}
_CLASSES = ("bernoulli", "categorical")
_COUNTS = ("poisson", "negative-binomial")
_LEAST_TRAINING_ROWS = 3


@dataclass(frozen=True)
class Prepared:
    """Everything that a fit needs.

    Attributes:
        recipe: JSON from which `rebuild_model` makes the model again.
        parts: The model's arguments for "training", "calibration" and "test", where not empty.
        rows: The lines of the table in each of those parts.
        description: Sentences on the model that was chosen and what it is given.
    """

    model: Callable[..., Any]
    recipe: dict[str, Any]
    encoder: Encoder
    parts: dict[str, dict[str, Any]]
    rows: dict[str, pd.Index]
    description: list[str]


def prepare(
    table: Table,
    target: str,
    *,
    model: str = "glm",
    likelihood: Likelihood | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    missing: str = "refuse",
    test_fraction: float = 0.0,
    calibration_fraction: float = 0.0,
    seed: int = 0,
    in_order: bool = False,
) -> Prepared:
    """Choose columns, split the rows, and learn the encoding from the training rows.

    The split is random. For a series, `in_order` tests on the last rows and calibrates on none.
    """
    target = table.require(target, "--target")
    ignored = {table.require(name, "--ignore") for name in ignore}
    text = {table.require(name, "--categorical") for name in categorical}
    if target in ignored:
        raise DataError(f"{target!r} is both the --target and in --ignore; choose one.")
    if model in READY_MODELS:
        roles = Roles(matrix="x")
    elif likelihood:
        raise DataError("--likelihood is for the ready models; your own model states its own.")
    else:
        function = load_model(model)
        roles = assign_roles(function, table, target, ignored, text)

    outcome = parse(table, target, "text" if target in text or likelihood in _CLASSES else None)
    if model in READY_MODELS and outcome.kind == "number" and likelihood is None:
        coded = holds_classes(target, outcome.values.dropna().to_numpy())
        outcome = _as_classes(outcome) if coded else outcome
    named = {
        argument: parse(table, name, "text" if name in text else None)
        for argument, name in roles.named.items()
    }
    taken = {target, *ignored, *roles.named.values()}
    others = [name for name in table.cells if name not in taken] if roles.matrix else []
    if model in READY_MODELS:
        others.sort(key=natural_order)  # So that the order of a file's columns changes nothing.
    inputs = input_columns(table, others, text)
    required = [outcome, *named.values()]
    refuse_totals(table, [*required, *inputs])
    usable = complete_rows(table, inputs, required, missing)
    check_target(Column(target, outcome.kind, outcome.values[usable]))
    labelled = [column for column in required if column.kind == "text"]
    if in_order:
        refuse_unsorted_dates(table, [name for name in table.cells if name not in ignored])
        rows = _split_series(table, usable, test_fraction)
    else:
        rows = _split(usable, labelled, test_fraction, calibration_fraction, seed)
        # Rows to come will be later than dated ones, so there a drift matters and must show.
        dates = [column.values for column in (*inputs, *named.values()) if column.kind == "date"]
        if dates and "calibration" in rows and "test" not in rows:
            rows["calibration"] = dates[0][rows["calibration"]].sort_values(kind="stable").index

    training = rows["training"]
    encoder = Encoder(
        target=Feature.learn(outcome, training),
        target_argument=roles.target,
        inputs=_learn_inputs(table, inputs, training, target) if roles.matrix else [],
        matrix_argument=roles.matrix,
        named={argument: Feature.learn(column, training) for argument, column in named.items()},
        counts=roles.counts,
        spelling={**table.seen, "separator": str(table.separator)},
    )
    columns = {column.name: column for column in [*required, *inputs]}
    parts = {part: encoder.encode(table, columns, lines) for part, lines in rows.items()}
    if model not in READY_MODELS:
        refuse_unranked_labels(function, parts["training"], encoder)
        recipe = {"name": model}
        return Prepared(function, recipe, encoder, parts, rows, _describe_arguments(encoder))
    ready, sentence = _ready_model(model, likelihood, table, outcome, parts["training"])
    settings = {key.name: asdict(ready)[key.name] for key in fields(ready) if key.init}
    sentences = [sentence, f"Inputs: {listing(feature.name for feature in encoder.inputs)}."]
    return Prepared(ready, {"name": model, **settings}, encoder, parts, rows, sentences)


def rebuild_model(recipe: Mapping[str, Any], reference: str | None) -> Callable[..., Any]:
    """The model of a saved fit. A file is run only where the user names it again."""
    settings = dict(recipe)
    name = settings.pop("name")
    if name in READY_MODELS and reference in (None, name):
        return READY_MODELS[name](**settings)
    if name in READY_MODELS:
        raise DataError(f"This fit is of the ready model {name}; drop --model.")
    if reference is None:
        raise DataError(
            f"This fit is of your own model, and saved fits hold no code. Add --model {name}"
        )
    return load_model(reference)


def _as_classes(column: Column) -> Column:
    labels = column.values.map(lambda value: f"{value:.15g}", na_action="ignore")
    return Column(column.name, "text", labels.astype(object))


def _split(
    rows: pd.Index, labelled: list[Column], test: float, calibration: float, seed: int
) -> dict[str, pd.Index]:
    """A random split, in which one row of every class and group is sure to be a training row."""
    if not (test >= 0 and calibration >= 0 and test + calibration < 1):
        raise DataError(
            "The fractions of rows held out for testing and calibration must be at least 0 and "
            f"leave some for training; got {test:g} and {calibration:g}."
        )
    shuffled = rows[generator(derive_key(seed, "split")).permutation(len(rows))]
    spare = np.ones(len(rows), dtype=bool)
    for column in labelled:
        spare &= column.values[shuffled].duplicated().to_numpy()
    num_test, num_calibration = (
        int(np.ceil(round(len(rows) * share, 6))) for share in (test, calibration)
    )
    held_out = shuffled[spare][::-1][: num_test + num_calibration]
    if len(rows) - len(held_out) < _LEAST_TRAINING_ROWS:
        raise DataError(
            f"Only {len(rows) - len(held_out)} of {len(rows)} row(s) are left for training, and at "
            f"least {_LEAST_TRAINING_ROWS} are needed. Give more rows, or hold out fewer."
        )
    if len(held_out) < num_test + num_calibration:
        raise DataError(
            f"Too many labels of {listing(column.name for column in labelled)} occur in one row "
            f"only to hold out {num_test + num_calibration} rows. Lower --calibration-fraction "
            "(and, for compare, --test-fraction); 0 is allowed."
        )
    parts = {
        "training": rows.difference(held_out),
        # In random order, or a file that is merely sorted would pass for a drifting series.
        "calibration": held_out[num_test:],
        "test": held_out[:num_test].sort_values(),
    }
    return {part: lines for part, lines in parts.items() if len(lines)}


def _split_series(table: Table, rows: pd.Index, test: float) -> dict[str, pd.Index]:
    gaps = table.cells.loc[rows[0] : rows[-1]].index.difference(rows)
    if len(gaps):
        raise DataError(
            f"{table.source}, {table.line(gaps[0])} lacks a value. The model reads its rows as a "
            "series, so leaving one out would shift the rest. Complete it, or fit from Python."
        )
    training = rows[: len(_split(rows, [], test, 0.0, 0)["training"])]
    held_out = {"test": rows[len(training) :]} if len(training) < len(rows) else {}
    table.note(
        "The model reads its rows as a series, so they stay in the file's order: the last ones "
        "are for any test, and none is held out for calibration."
    )
    return {"training": training, **held_out}


def _learn_inputs(table: Table, inputs: list[Column], rows: pd.Index, target: str) -> list[Feature]:
    features = []
    for column in inputs:
        if column.values[rows].nunique(dropna=False) > 1:
            features.append(Feature.learn(column, rows))
        else:
            table.note(f"Left out {column.name!r}: it is the same in every training row.")
    if not features:
        raise DataError(
            f"{table.source} has no column left from which to predict {target!r}: "
            "the others are ignored, empty, constant or identifiers."
        )
    return features


def _ready_model(
    name: str, likelihood: Likelihood | None, table: Table, outcome: Column, data: dict[str, Any]
) -> tuple[GLM | MLP, str]:
    """The model, and a sentence on its likelihood."""
    x, y = data["x"], data["y"]
    if np.ptp(y) == 0:
        raise DataError(f"{outcome.name!r} is the same in every training row. Give more rows.")
    reason = ""
    if outcome.kind == "text":
        classes = sorted(outcome.values.dropna().unique(), key=natural_order)
        if likelihood not in (None, "categorical") and (likelihood, y.max()) != ("bernoulli", 1):
            raise DataError(
                f"--likelihood {likelihood} does not suit {outcome.name!r}, which holds the "
                f"{len(classes)} labels {listing(classes, 5)}. Use --likelihood categorical."
            )
        if likelihood is None:
            likelihood = "bernoulli" if y.max() == 1 else "categorical"
            reason = f"it holds {y.max() + 1} classes ({listing(classes, 5)})"
    elif likelihood in _COUNTS:
        if name == "mlp":
            raise DataError("--model mlp has no count likelihood; use --model glm.")
        wrong = (outcome.values % 1 > 0) | (outcome.values < 0)
        if wrong.any():
            raise table.fault(outcome.name, wrong, "is no count. Use --likelihood normal.")
    elif likelihood is None:
        chosen = ("normal", "it holds numbers") if name == "mlp" else numeric_likelihood(x, y)
        likelihood, reason = chosen  # type: ignore[assignment]
    assert likelihood is not None
    sentence = f"Model: {name} with a {likelihood} likelihood for {outcome.name!r}"
    sentence += f", as {reason}; --likelihood sets another." if reason else "."
    if name == "mlp":
        return MLP(num_classes=int(y.max()) + 1 if likelihood in _CLASSES else None), sentence
    return glm_for(likelihood, y), sentence


def _describe_arguments(encoder: Encoder) -> list[str]:
    def meaning(feature: Feature) -> str:
        codes = f" as codes from 0 for {listing(feature.labels, 6)}" if feature.labels else ""
        unit = f" in {feature.unit}, at face value" if feature.unit else codes
        return repr(feature.name) + (" as days since 1970" if feature.kind == "date" else unit)

    given = {argument: meaning(feature) for argument, feature in encoder.named.items()}
    if encoder.matrix_argument:
        given[encoder.matrix_argument] = f"a standardised matrix of {listing(encoder.headings)}"
    for argument, counted in encoder.counts.items():
        given[argument] = f"the number of {f'labels in {counted!r}' if counted else 'rows'}"
    given[encoder.target_argument] = f"the target {meaning(encoder.target)}"
    return [f"Argument {argument} is {text}." for argument, text in given.items()]
