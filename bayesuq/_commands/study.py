"""`bayesuq study`."""

from itertools import count
from pathlib import Path
from typing import Any

from bayesuq._commands.runtime import connected, keep_compiled_code
from bayesuq._commands.settings import Cluster
from bayesuq._commands.terminal import say
from bayesuq._errors import InferenceError
from bayesuq._report.formatting import seconds
from bayesuq._studies.findings import findings
from bayesuq._studies.study import Cell, CheckedStudy


def run(file: Path, *, out: Path | None, check: bool, cluster: Cluster) -> None:
    keep_compiled_code(cluster.cache)
    study = CheckedStudy(file, out)
    total = len({key for group in study.plan.groups for key in group.keys.values()})
    missing, numbers = len(study.missing), count(1)
    say(f"{file} has {total} cell(s): {total - missing} saved, {missing} to run.")
    if check:
        return

    def show(cell: Cell, record: dict[str, Any]) -> None:
        group, verdict = cell.group, record["verdict"]
        place = f"{group.dataset}, {group.model}, {study.plan.unit} {group.run}, {cell.method}"
        detail = record["reason"] if verdict == "failed" else seconds(record["seconds"])
        say(f"[{next(numbers)}/{missing}] {place}: {verdict} ({detail})")

    with connected(cluster) as executor:
        summary = study.run(executor, show)
    for sentence in findings(summary):
        say(f"- {sentence}")
    say(f"Wrote {study.out / 'report.html'}, with tables, figures and the record beside it.")
    if (summary.fits["verdict"] == "failed").all():
        raise InferenceError("Every fit failed. The report gives the reasons.")
