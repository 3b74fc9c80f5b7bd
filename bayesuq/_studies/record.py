"""The record of how a study was made."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bayesuq._studies.entries import LoadedData
from bayesuq._studies.schema import DatasetEntry
from bayesuq._studies.summary import Summary

FORMAT_VERSION = 1


def make_record(summary: Summary, out: Path) -> dict[str, Any]:
    plan, file = summary.plan, summary.plan.file
    words = ["bayesuq", "study", _shown(plan.path)]
    if out.resolve() != plan.path.with_suffix("").resolve():
        words += ["--out", _shown(out)]
    sources = [model.source for model in plan.models.values() if model.source]
    sources += [source for method in plan.methods.values() for source in method.sources]
    sources += [data.source for data in plan.datasets.values() if isinstance(data, LoadedData)]
    environments = [record["environment"] for record in summary.records.values()]
    return {
        "format": FORMAT_VERSION,
        "command": shlex.join(words),
        "settings": {"seed": file.seed, "level": file.level, "dtype": file.dtype}
        | {"reference": plan.reference, "conformal_bayes": file.conformal_bayes},
        "models": {
            label: {
                "model": Path(file.models[label].model).name,
                "settings": model.settings,
                **model.options,
            }
            for label, model in plan.models.items()
        },
        "methods": {label: method.description for label, method in plan.methods.items()},
        "datasets": {
            label: data.description + _reading_options(file.datasets[label])
            for label, data in plan.datasets.items()
        },
        "runs": [
            {
                "dataset": group.dataset,
                "model": group.model,
                plan.unit: group.run,
                "run_seed": group.seed,
                "data_sha256": group.digest,
                "sizes": summary.records[group, next(iter(group.keys))]["sizes"],
                "cells": {method: key[:32] for method, key in group.keys.items()},
            }
            for group in plan.groups
        ],
        "environments": list({repr(item): item for item in environments}.values()),
        "sources": {plan.path.name: plan.text}
        | {name: text for source in sources for name, text in source.texts.items()},
    }


def record_lines(summary: Summary, record: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The record in brief, for people."""
    plan = summary.plan
    yield "Command", record["command"]
    yield (
        "Settings",
        f"Level {plan.file.level:g}. Each fit's randomness derives from seed "
        f"{plan.file.seed}, its label and its {plan.unit}.",
    )
    for label, model in record["models"].items():
        settings = "".join(f", {name}={value!r}" for name, value in model["settings"].items())
        yield f"Model {label}", model["model"] + settings
    described = set()
    for group, run in zip(plan.groups, record["runs"], strict=True):
        if (pair := f"Data {group.dataset}, for {group.model}") in described:
            continue
        described.add(pair)
        sizes = run["sizes"]
        counts = {"parameters": sizes["parameters"], "training rows": sizes["train"]}
        counts["calibration rows"] = sizes["calibration"]
        counts |= {f"test rows{name and f' ({name})'}": n for name, n in sizes["test"].items()}
        listed = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        text = f"{record['datasets'][group.dataset]}. The first {plan.unit} has {listed}; "
        yield pair, " ".join([f"{text}SHA-256 {group.digest[:16]}.", *group.split.notes])
    yield from ((f"Method {label}", text) for label, text in record["methods"].items())
    for environment in record["environments"]:
        versions = ", ".join(f"{name} {number}" for name, number in environment["versions"].items())
        cache = " Compiled code was cached on disk, which can lower costs."
        yield (
            "Run on",
            f"{environment['hardware']}, in {environment['dtype']}. {versions}."
            + cache * environment["compilation_cache"],
        )


def _reading_options(entry: DatasetEntry) -> str:
    elsewhere = {"file", "loader", "arguments", "models", "methods", "splits"}
    given = entry.model_dump(exclude_unset=True, exclude=elsewhere)
    return "".join(f", {name}={value!r}" for name, value in given.items())


def _shown(path: Path) -> str:
    """A path from the working folder, or else its name alone: the record may be published."""
    path, here = path.resolve(), Path.cwd().resolve()
    return path.relative_to(here).as_posix() if path.is_relative_to(here) else path.name
