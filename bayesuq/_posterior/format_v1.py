"""A posterior as a tree of arrays and JSON, and back."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xarray

from bayesuq._analysis.few_rows import few_rows
from bayesuq._analysis.identity import far_signature, same_far_signature, same_signature, signature
from bayesuq._diagnostics.verdict import Check, Diagnostics
from bayesuq._errors import BayesuqError, DataError
from bayesuq._methods.problem import bind_checked
from bayesuq._model.arguments import Model, is_frame, nest
from bayesuq._model.bound import BoundModel
from bayesuq._model.indexes import Dates
from bayesuq._model.sites import site_name
from bayesuq._model.source import read_source
from bayesuq._model.treatment import declaration_of
from bayesuq._posterior.arviz import saved_groups, variable_names
from bayesuq._posterior.dimensions import Dimensions
from bayesuq._posterior.draws import Draws, constrained_draws
from bayesuq._posterior.packing import pack, unpack
from bayesuq._posterior.record import FitState
from bayesuq._posterior.tables import joined_tables, split_tables

_MAX_LOG_LIKELIHOODS = 20_000_000
_PLAIN_FIELDS = ("method", "seconds", "settings", "seed", "extras")
# Outside the recipe, whose every entry the first readers of this format pass on to `fit`.
_SOURCE_FIELDS = ("coords", "categories", "placeholders", "dates", "weighs_factors")


def to_tree(state: FitState) -> xarray.DataTree:
    if state.stored is not None:
        return state.stored.copy()
    tree = saved_groups(state, _MAX_LOG_LIKELIHOODS)
    bound, draws = state.bound, state.draws
    assert bound is not None
    source, identity, precision = bound.source, state.signature, bound.dtype.name
    # Only float64 tells a small edit from rounding.
    if precision != "float64" and state.unchanged_model():
        identity, precision = (
            signature(few_rows(bound.astype("float64")), draws.positions),
            "float64",
        )
    arrays = {
        "positions": draws.positions,
        "signature": identity,
        "weights": source.weights,
    }
    if state.unchanged_model():
        arrays["far_signature"] = far_signature(few_rows(bound.astype(precision)), draws.positions)
    if draws.log_q is not None:
        arrays["log_q"] = draws.log_q
    if draws.anchors is not None:
        arrays.update(anchors=draws.anchors, anchor_index=draws.anchor_index)
    record = {name: getattr(state, name) for name in _PLAIN_FIELDS}
    groups = {"constant_data": source.values, "state": arrays, "info": state.info}
    if declaration_of(source.function):
        groups["network"] = bound.arguments.buffers
    columns, tables = split_tables(source.values)
    if tables:
        groups["table_columns"], record["tables"] = columns, tables
    if source.mode or source.carried:
        record.update(mode=source.mode, carried=source.carried)
    if few_rows(bound) is not bound:
        record["signature_on_few_rows"] = True
    for group, values in groups.items():
        tree[group], record[group] = pack(values)
    recipe = {name: getattr(source, name) for name in ("columns", "target", "rows", "dtype")}
    if source.network is not None:
        recipe["network"] = source.network
    record.update(
        num_chains=draws.num_chains,
        markov=draws.markov,
        recipe=recipe,
        signature_dtype=precision,
        dimensions=asdict(state.dimensions),
        **{name: getattr(source, name) for name in _SOURCE_FIELDS},
        diagnostics=asdict(state.diagnostics),
        sites=list(state.values),
        layout={name: block.shape for name, block in bound.layout.items()},
    )
    tree.attrs["posterior"] = json.dumps(record)
    return tree


def from_tree(tree: xarray.DataTree, model: Model | None) -> FitState:
    record = json.loads(tree.attrs["posterior"])
    state = unpack(tree, "state", record["state"])

    def flat(array: Any) -> np.ndarray:
        return array.values.reshape(len(state["positions"]), *array.shape[2:])

    safe = variable_names(record["sites"])
    values = {site_name(name): flat(tree["posterior"][safe[name]]) for name in record["sites"]}
    stats = tree["sample_stats"].data_vars if "sample_stats" in tree else {}
    checks, prediction_checks = (
        tuple(Check(**check) for check in record["diagnostics"].get(name, ()))
        for name in ("checks", "prediction_checks")
    )
    return FitState(
        **{name: record[name] for name in _PLAIN_FIELDS},
        values=values,
        diagnostics=Diagnostics(checks, tuple(record["diagnostics"]["notes"]), prediction_checks),
        info=unpack(tree, "info", record["info"]),
        bound=None if model is None else _verified(model, tree, record, state, values),
        draws=Draws(
            state["positions"],
            record["num_chains"],
            record["markov"],
            state.get("anchors"),
            state.get("anchor_index"),
            {str(name): flat(array) for name, array in stats.items()},
            state.get("log_q"),
        ),
        dimensions=Dimensions(**record.get("dimensions", {})),
        latent_sites=tuple(map(site_name, record["layout"])),
        stored=tree.copy() if model is None else None,
        signature=state["signature"] if model is None else None,
    )


def _verified(
    model: Model,
    tree: xarray.DataTree,
    record: Mapping[str, Any],
    state: Mapping[str, Any],
    draws: Mapping[str, np.ndarray],
) -> BoundModel:
    """The model on the saved data, if it is the model that was fitted."""
    values = unpack(tree, "constant_data", record["constant_data"])
    if "tables" in record:
        arrays = unpack(tree, "table_columns", record["table_columns"])
        values |= joined_tables(arrays, record["tables"])
    remedy = "Pass the model as it was, or load without one for the draws, or fit again."
    if '["other", ' in json.dumps(record.get("tables")):
        remedy += " A table's unusual objects were saved as text: fit on numbers in their place."
    if unsaved := [name for name in record["constant_data"] if name not in values]:
        remedy += (
            f" The file does not hold the argument {unsaved[0]!r}, which is neither numbers nor "
            f"text: bind it, as in functools.partial(model, {unsaved[0]}=...)."
        )

    def edited(how: str) -> DataError:
        return DataError(f"This is not the model that was fitted: {how}. {remedy}")

    recipe = dict(record["recipe"])
    columns = recipe.pop("columns")
    try:
        # The fit has already matched the tables' rows, by position.
        plain = {n: v.reset_index(drop=True) if is_frame(v) else v for n, v in values.items()}
        source = read_source(model, nest(plain), weights=state["weights"], **recipe)
        later = {n: record[n] for n in (*_SOURCE_FIELDS, "mode", "carried") if n in record}
        later["values"] = {name: values[name] for name in source.values}
        later["dates"] = Dates(*dates) if (dates := record.get("dates")) else None
        later.setdefault("weighs_factors", False)
        if "network" in record:
            later["buffers"] = unpack(tree, "network", record["network"])
        bound = bind_checked(replace(source, columns=columns, **later))
    except BayesuqError as error:
        raise edited(f"it fails on the saved data ({error})") from error
    saved = [(site_name(name), tuple(shape)) for name, shape in record["layout"].items()]
    if (found := [(name, block.shape) for name, block in bound.layout.items()]) != saved:
        raise edited(f"its latent sites are {dict(found)}, and the fit's are {dict(saved)}")
    in_precision = bound.astype(record.get("signature_dtype", "float64"))
    if record.get("signature_on_few_rows"):
        in_precision = few_rows(in_precision)
    if not same_signature(in_precision, state["positions"], state["signature"]):
        raise edited("its log density differs, so a prior, a layer or the likelihood has changed")
    if "far_signature" in state and not same_far_signature(
        in_precision, state["positions"], state["far_signature"]
    ):
        raise edited("its log density differs beyond the range of the training inputs")
    # The saved values of linearised sites are not the model's own, and the density covers them.
    linearised = record["sites"] if "anchors" in state else ()
    for name, first in constrained_draws(bound, state["positions"][:1])[0].items():
        before = first if name in linearised else draws.get(name, first)[:1]
        if before.shape != first.shape or not np.allclose(
            first, before, 1e-3, 1e-4, equal_nan=True
        ):
            raise edited(f"it gives other values of {name!r}")
    return bound
