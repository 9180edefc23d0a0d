"""How `gpuslice migrate` lays out its report."""

import itertools
import json
from collections.abc import Iterator

import yaml

from gpuslice.migrate.notes import Note
from gpuslice.migrate.report import Report
from gpuslice.terminal.layout import wrap
from gpuslice.terminal.words import counted, printable

_WIDTH = 100
NOTHING = (
    "Found no workload that uses another way of sharing GPUs. "
    "If nvidia.com/gpu is time-sliced where these run, pass --replicas."
)


def describe(report: Report) -> str:
    return "\n".join(map(printable, _lines(report)))


def note_line(note: Note) -> str:
    return ": ".join(filter(None, (str(note.subject), note.message)))


def _lines(report: Report) -> Iterator[str]:
    blocking = [note for note in report.notes if note.blocks]
    if report.systems:
        yield f"Moving {counted(len(report.workloads), 'workload')} from {' and '.join(report.systems)}."
    else:
        yield "Nothing was translated." if blocking else NOTHING
    if report.workloads:
        yield from ("", "Workloads")
    for move in report.workloads:
        yield f"  {move.subject}"
        yield from (f"    - {key}: {value}" for key, value in move.remove)
        yield from (f"    + {key}: {json.dumps(value)}" for key, value in move.add)
        if move.pool:
            yield f"    It gets a share of the pool {move.pool}, with its nvidia.com/gpu as it is."
    others = [note for note in report.notes if not note.blocks]
    for title, notes in (
        ("Needs your attention first", blocking),
        ("What has no equivalent, or will differ", others),
    ):
        yield from ("", title) if notes else ()
        for subject, about_it in itertools.groupby(notes, lambda note: str(note.subject)):
            yield from [f"  {subject}"] if subject else ()
            yield from (line for note in about_it for line in wrap(note.message, _WIDTH, "    * "))
    if report.policy:
        yield from ("", "SharingPolicy (save it as policy.yaml)")
        yield from (f"  {line}" for line in yaml.safe_dump(report.policy, sort_keys=False).splitlines())
    if report.steps:
        yield from ("", "Steps")
    for number, step in enumerate(report.steps, 1):
        yield from wrap(step.text, _WIDTH, f"{number:3}. ")
        yield from (f"       {command}" for command in step.commands)
