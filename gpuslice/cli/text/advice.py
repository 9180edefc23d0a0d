"""The reports of `fit` and `why`, for a terminal."""

import shutil
from collections.abc import Iterable, Iterator

from gpuslice.advice import fit, why
from gpuslice.advice.explain import Explanation
from gpuslice.advice.pod_status import State
from gpuslice.fleet.waiting import read_reasons
from gpuslice.terminal.layout import wrap
from gpuslice.terminal.words import counted, some_of

_MOST_CAUSES = 12
_MOST_WAITING = 5
_LONGEST_TEXT = 1200


def paragraph(text: str, first: str = "", rest: str | None = None) -> list[str]:
    width = max(min(shutil.get_terminal_size((110, 0)).columns, 120), 60)
    return wrap(text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT), width, first, rest)


def section(title: str, entries: Iterable[str], mark: str = "  - ") -> Iterator[str]:
    if lines := [line for entry in entries for line in paragraph(entry, mark)]:
        yield from ("", title, *lines)


def _notes(notes: Iterable[str]) -> Iterator[str]:
    for note in notes:
        yield from ("", *paragraph(note))


def describe_explanation(explanation: Explanation, title: str) -> Iterator[str]:
    shown, rest = explanation.causes[:_MOST_CAUSES], explanation.causes[_MOST_CAUSES:]
    yield from _notes(explanation.notes)
    yield from ("", title)
    width = max((len(group.cause) for group in shown), default=0)
    for group in shown:
        nodes = f"{counted(len(group.nodes), 'node')} ({some_of(group.nodes)})"
        yield from paragraph(f"{nodes}: {group.text}.", f"  {group.cause:{width}}  ")
    if rest:
        yield f"  ... and {counted(len(rest), 'more cause')}, which -o json lists"
    if not shown:
        yield "  The cluster has no nodes."
    if miss := explanation.nearest_miss:
        yield from section("Nearest miss", [f"{miss.node}: {miss.text}."], "  ")
    yield from section("What would let it run", explanation.remedies)
    if shown and not explanation.remedies:
        yield from ("", "No single change was found that would let it run.")


def _caveats(report: fit.Report | why.Report) -> Iterator[str]:
    if report.not_modelled:
        yield from ("", *paragraph(f"Not modelled: {'; '.join(report.not_modelled)}.", rest="  "))
    if report.limited:
        yield from ("", *paragraph(report.limited))


def describe_fit(report: fit.Report) -> Iterator[str]:
    for entry in report.workloads:
        yield ""
        yield from _describe_entry(entry)
    waiting = [f"{name}: {'; '.join(map(str, read_reasons(text)))}" for name, text in report.waiting.items()]
    yield from section(f"Already waiting: {counted(len(waiting), 'pod')}", waiting[:_MOST_WAITING])
    yield from _notes(report.notes)
    yield from _caveats(report)


def _describe_entry(entry: fit.Entry) -> Iterator[str]:
    part = f", at {entry.part}," if entry.part else ""
    asks = f"{entry.object} in {entry.namespace}{part} asks for {entry.request}"
    if (room := entry.room) is None:
        yield from paragraph(f"{asks}. The request is valid.")
        return
    verdict = f"{room.fit:,} of {counted(entry.replicas, 'replica')} would fit"
    if room.next_replica is None:
        more = f"{room.more:,}" if room.more_is_exact else f"at least {room.more:,}"
        verdict += f", with room for {more} more" if room.more else ", and no more"
    yield from paragraph(f"{asks}: {verdict}.")
    if room.nodes:
        yield from paragraph(
            f"On {some_of([f'{name} ({count})' for name, count in room.nodes.items()], 10)}.", "  "
        )
    if entry.surges and room.fit and not (room.more or room.next_replica):
        yield from paragraph(
            "A rolling update could then deadlock, with no room for its first new replica. Set maxSurge: 0 "
            "and maxUnavailable: 1 in the strategy.",
            "  ",
        )
    for note in entry.notes:
        yield from paragraph(note, "  ")
    if room.borrowed_gpus:
        yield f"  {counted(room.borrowed_gpus, 'GPU')} would be borrowed from the device plugin."
    if entry.not_modelled:
        yield from paragraph(f"Fewer may fit, because this leaves out {', '.join(entry.not_modelled)}.", "  ")
    if room.next_replica:
        yield from describe_explanation(room.next_replica, "What stops the next replica")


def describe_why(report: why.Report) -> Iterator[str]:
    if report.overview:
        yield from (*paragraph(report.overview), "")
    yield from _describe_pod(report)
    for other in report.others:
        yield from ("", "---", "", *_describe_pod(other))


def _describe_pod(report: why.Report) -> Iterator[str]:
    alike = f" In the same state: {some_of(report.alike)}." * bool(report.alike)
    yield from paragraph(report.summary + alike)
    yield from _notes(report.notes)
    yield from section("Containers", (f"{each.container}: {each.message}" for each in report.containers))
    yield from section("Slices", report.slices)
    yield from section("Resizes", report.resizes)
    yield from section("In the queue", report.queue, "  ")
    if report.explanation:
        yield from describe_explanation(report.explanation, "What stops it")
    elif report.scheduler_says and not report.is_on_its_way:
        yield from section("The scheduler says", map(str, read_reasons(report.scheduler_says)))
    # Those repeat the pod's condition, or are over once it has a node.
    stale = {"FailedScheduling"}
    if report.explanation or report.node or report.is_on_its_way:
        stale.add("NoGpuSlice")
    events = [
        each for each in report.events or () if each.reason not in stale or report.state is State.ABSENT
    ]
    yield from section("Events", (f"{each.last_seen[:19]}Z {each.reason}: {each.message}" for each in events))
    if report.events is None:
        yield from ("", "You may not list this namespace's Events, which may say more.")
    yield from _caveats(report)
