"""From a study file to its cells, each with a key made of all that determines it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bayesuq._errors import BayesuqError, DataError
from bayesuq._methods.registry import METHODS
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.source import Source, read_source
from bayesuq._report.columns import COLUMNS
from bayesuq._seeds import derive_key
from bayesuq._studies.digests import digest
from bayesuq._studies.entries import (
    LoadedData,
    Split,
    StudyMethod,
    StudyModel,
    TableData,
    read_method,
    read_model,
)
from bayesuq._studies.schema import (
    MethodEntry,
    StudyFile,
    choose,
    plain,
    read_study_file,
    respell,
    under,
)
from bayesuq._studies.sweeps import expanded
from bayesuq._studies.trainer import Trainer
from bayesuq._studies.user_code import own_code
from bayesuq._workbench.analysis import Analysis
from bayesuq._workbench.distances import MIN_DRAWS
from bayesuq._workbench.held_out import read_held_out
from bayesuq._workbench.pooled_scores import read_test_groups
from bayesuq._workbench.scorer import Scorer


@dataclass(eq=False)
class Group:
    """One model on one split of a data set: what its methods share.

    Attributes:
        run: The number of the split, or of the seed.
        digest: Of the data.
        keys: Each method's cell, by label.
        distance_keys: Each cell's distances from the reference, if there is one.
    """

    file: StudyFile
    dataset: str
    model: str
    run: int
    split: Split
    options: dict[str, Any]
    digest: str
    keys: dict[str, str] = field(default_factory=dict)
    distance_keys: dict[str, str] = field(default_factory=dict)

    @property
    def seed(self) -> int:
        return int(derive_key(self.file.seed, "run", self.run)[0])

    @cached_property
    def test_digest(self) -> str:
        return digest(self.split.test)

    @cached_property
    def bench(self) -> tuple[Analysis, Scorer]:
        """The model analysed on these rows, and how to score it. Raises what is wrong."""
        split, file = self.split, self.file
        with self._as_source() as source:
            analysis = Analysis.of(source)
            bound = analysis.fresh()
            held_out = read_held_out(bound, split.test, split.calibration, file.level)
            groups = read_test_groups(held_out, file.datasets[self.dataset].groups)
            for site, draws in (split.reference or {}).items():
                _check_reference(bound, site, np.asarray(draws))
        return analysis, Scorer(held_out, file.level, self.seed, file.conformal_bayes, groups)

    def fingerprint(self) -> str:
        """Of the traced model, which shows whatever it reads from a file or another package."""
        with self._as_source() as source:
            structure = bind(source).structure
        return "" if structure.has_callbacks else structure.fingerprint

    @contextmanager
    def _as_source(self) -> Iterator[Source]:
        with under(f"models.{self.model} on datasets.{self.dataset}"):
            try:
                yield read_source(self.split.model, self.split.train, **self.options)
            except (BayesuqError, MemoryError):
                raise
            except Exception as error:  # The model is the user's, and may raise anything.
                raise DataError(f"The model raised {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Published:
    """Figures from elsewhere, by column and then by data set."""

    label: str
    source: str
    values: dict[str, dict[str, float]]


@dataclass(frozen=True)
class StudyPlan:
    """A study file with every name in it resolved. `reference` is a label of `methods`."""

    path: Path
    text: str
    file: StudyFile
    models: dict[str, StudyModel]
    methods: dict[str, StudyMethod]
    datasets: dict[str, TableData | LoadedData]
    reference: str | None
    columns: list[str] | None
    published: list[Published]
    groups: list[Group] = field(default_factory=list)

    @property
    def unit(self) -> str:
        """What the runs of a method differ in."""
        return "seed" if self.file.seeds else "split"

    def reference_on(self, dataset: str) -> str | None:
        """The label of the data set's own reference, or else of the study's."""
        if (own := self.file.datasets[dataset].reference) is None:
            return self.reference
        with under(f"datasets.{dataset}.reference"):
            label = choose(own, self.methods, "method")
            if isinstance(self.methods[label].method, Trainer):
                raise DataError(f"It needs draws, and {label!r} has none. Name a sampler.")
        return label


def read_plan(path: Path) -> StudyPlan:
    (text, file), folder = read_study_file(path), path.parent
    file = expanded(file, folder)
    entries, reference = dict(file.methods), None
    if file.reference and plain(file.reference) != "none":
        with under("reference"):
            reference = choose(file.reference, dict.fromkeys([*METHODS, *entries]), "method")
        entries = {reference: MethodEntry(method=reference)} | entries
    with under("columns"):
        columns = file.columns and [choose(name, COLUMNS, "column") for name in file.columns]
    published = list(_published(file))
    methods = {label: read_method(label, entry, folder) for label, entry in entries.items()}
    if reference and isinstance(methods[reference].method, Trainer):
        raise DataError(f"reference: It needs draws, and {reference!r} has none. Name a sampler.")
    models = {label: read_model(label, entry, folder) for label, entry in file.models.items()}
    plan = StudyPlan(path, text, file, models, methods, {}, reference, columns, published)
    for label, entry in file.datasets.items():
        with under(f"datasets.{label}"):
            plan.datasets[label] = (
                LoadedData(entry, folder) if entry.loader else TableData(entry, file, folder)
            )
        plan.groups.extend(_groups(plan, label))
    return plan


def _groups(plan: StudyPlan, dataset: str) -> Iterator[Group]:
    file, entry = plan.file, plan.file.datasets[dataset]
    with under(f"datasets.{dataset}.models"):
        models = {choose(name, plan.models, "model") for name in entry.models or plan.models}
    with under(f"datasets.{dataset}.methods"):
        methods = {choose(name, plan.methods, "method") for name in entry.methods or plan.methods}
    if entry.likelihood and all(plan.models[label].source for label in models):
        raise DataError(f"datasets.{dataset}.likelihood: It is for glm and mlp. Remove it.")
    code, reference = own_code(), plan.reference_on(dataset)
    labels = [label for label in plan.methods if label in {reference, *methods}]
    for label, model in ((label, model) for label, model in plan.models.items() if label in models):
        options = model.options | {"dtype": file.dtype}
        for run in file.seeds or entry.splits or file.splits or [0]:
            with under(f"datasets.{dataset}"):
                split = plan.datasets[dataset].split(model, 0 if file.seeds else run)
                # The order counts too, since the first test set is the one like training.
                order = list(split.test) if isinstance(split.test, Mapping) else []
                data = digest(split.train, split.test, order, split.calibration, split.target_scale)
                stored = split.reference and digest(split.reference)
            group = Group(file, dataset, label, run, split, options, data)
            shared = digest(
                code,
                [model.source.digest, group.fingerprint()] if model.source else repr(split.model),
                [options, data, file.seed, run, file.level, file.conformal_bayes, entry.groups],
            )
            for name in labels:
                method = plan.methods[name]
                sources = [source.digest for source in method.sources]
                group.keys[name] = digest(shared, name, method.description, sources)
            if base := (group.keys[reference] if reference else stored):
                group.distance_keys = {name: digest(key, base) for name, key in group.keys.items()}
            yield group


def _published(file: StudyFile) -> Iterator[Published]:
    for entry in file.published:
        key, values = f"published.{entry.label}", {}
        with under(key):
            columns = respell(entry.settings, COLUMNS, "column")
        for column, given in columns.items():
            with under(f"{key}.{column}"):
                if not isinstance(given, Mapping) and len(file.datasets) == 1:
                    given = dict.fromkeys(file.datasets, given)
                if not isinstance(given, Mapping) or any(
                    type(value) not in (int, float) for value in given.values()
                ):
                    raise DataError("Give a number for each data set, as in { boston = 2.76 }.")
                values[column] = respell(given, file.datasets, "data set")
        yield Published(entry.label, entry.source, values)


def _check_reference(bound: BoundModel, site: str, draws: np.ndarray) -> None:
    sites = bound.structure.sites
    known = [name for name in sites if sites[name].role in ("latent", "deterministic")]
    if site not in known:
        raise DataError(f"The reference draws hold {site!r}, but the model's sites are {known}.")
    shape = tuple(sites[site].shape)
    if draws.ndim == 0 or draws.shape[1:] != shape or len(draws) < MIN_DRAWS:
        raise DataError(
            f"The reference draws of {site!r} must be at least {MIN_DRAWS} of shape {shape}, "
            f"chain after chain; got shape {draws.shape}."
        )
    if draws.dtype.kind not in "iuf" or not np.isfinite(draws).all():
        raise DataError(f"The reference draws of {site!r} must be finite numbers.")
