"""Labels, and the spellings that mean the same one."""

import numpy as np
import pandas as pd

from bayesuq._tabular.table import Table, listing

MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "\\n"}
_TRUTH = dict.fromkeys(["true", "yes", "t", "y"], True) | dict.fromkeys(
    ["false", "no", "f", "n"], False
)


def read_labels(table: Table, name: str, cells: pd.Series) -> pd.Series:
    """Labels under one spelling each: the most common of those that mean the same."""
    text = cells.str.normalize("NFC").str.replace("[\\s\u00a0\x00]+", " ", regex=True).str.strip()
    text = text.str.replace(r"^(-?[0-9]+)\.0+$", r"\1", regex=True)
    text = text.mask(text.str.lower().isin(MISSING))
    spellings = list(text.value_counts().index)
    folded = {label.casefold() for label in spellings}
    # Three single letters are codes, even if F and N are among them.
    is_code = len(folded) > 2 and max(map(len, folded)) == 1
    is_boolean = {_TRUTH.get(label) for label in folded} == {True, False} and not is_code
    chosen: dict[object, str] = {}
    merged = {}
    for label in spellings:
        # In short codes, such as the genotypes AA and Aa, letter case can be the whole meaning.
        key = label.casefold() if len(label) > 2 else label
        usual = chosen.setdefault(_TRUTH[label.casefold()] if is_boolean else key, label)
        if usual != label:
            merged[label] = usual
    if merged:
        table.note(f"In {name!r}, read {listing(merged, 4)} as {listing(merged.values(), 4)}.")
    if len({label.casefold() for label in chosen.values()}) < len(chosen):
        table.note(f"In {name!r}, short codes that differ only in letter case stay apart.")
    return text.mask(text.isin(list(merged)), text.map(merged)) if merged else text


def match_labels(values: pd.Series, labels: list[str]) -> np.ndarray:
    """Each value's position in `labels`, (rows,), allowing for spelling; -1 if it has none."""
    keys: list[object] = [label.casefold() for label in labels]
    aliases: dict[str, bool] = {}
    if len(labels) == 2 and {_TRUTH.get(label.casefold()) for label in labels} == {True, False}:
        aliases = _TRUTH | {"1": True, "0": False}
        keys = [aliases[label.casefold()] for label in labels]
    exact = {label: position for position, label in enumerate(labels)}
    loose = {key: position for position, key in enumerate(keys)}
    loose = loose if len(loose) == len(labels) else {}
    positions = {
        value: exact.get(value, loose.get(aliases.get(value.casefold(), value.casefold()), -1))
        for value in values.dropna().unique()
    }
    return values.map(positions).fillna(-1).to_numpy(dtype=np.int64)
