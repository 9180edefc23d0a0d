"""The leader's view of each GPU, each quota, each team and the waiting pods.

At 5,000 nodes these are 200,000 series. prometheus-client would build them all in one go, and hold up
kube-scheduler's calls for seconds. So the text is written here, a little at each turn of the event loop.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import TypeVar

from msgspec import Struct

from gpuslice.core.planning.order import teams_of
from gpuslice.core.policy.resolve import Applicant
from gpuslice.core.policy.spec import Policy
from gpuslice.core.policy.teams import NO_TEAM
from gpuslice.core.request.quantity import BYTES_PER_MIB
from gpuslice.core.request.refusal import Cause, Refusal
from gpuslice.core.request.resize import Stage
from gpuslice.core.request.types import Request, SharingMode
from gpuslice.core.state.claim import Resources, State
from gpuslice.core.state.node import Gpu, Node
from gpuslice.core.state.queue import Offer
from gpuslice.core.state.team_use import Counting
from gpuslice_extender.metrics.counters import Counters, label_of, nearest_miss
from gpuslice_extender.metrics.fairness import held_gpus, waiting_groups
from gpuslice_extender.state import SchedulerState

T = TypeVar("T")
_Series = Iterable[tuple[str, float]]  # labels and value
_Gauge = tuple[str, str, _Series]  # name, description and series

_NODES_PER_TURN = 10
_LINES_PER_TURN = 400
_MOST_SHAPES = 20  # of waiting pods, from the front of the queue
_NO_ROOM = Refusal(Cause.NO_ROOM)
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class _Row(Struct, gc=False):
    node: Node
    gpu: Gpu
    labels: str
    closed: Cause | None
    allocated_mib: int | None  # None if an assignment cannot be read
    stranded_mib: int = 0

    @property
    def free_mib(self) -> int:
        return 0 if self.closed else max(self.gpu.free_mib, 0)

    @property
    def state(self) -> str:
        return label_of(self.closed) if self.closed else "open"


class _Slices:
    """What the slices on one model of GPU ask for."""

    def __init__(self) -> None:
        self.gpu_mib: Counter[int] = Counter()
        self.cpu_milli: Counter[int] = Counter()
        self.memory_mib: Counter[int] = Counter()

    def typical(self) -> tuple[int, int, int]:
        return _median(self.gpu_mib), _median(self.cpu_milli), _median(self.memory_mib)


async def gauges(cluster: SchedulerState, counters: Counters) -> AsyncIterator[str]:
    for name, description, series in (
        *await _queue(cluster, counters),
        *_quotas(cluster),
        *_fairness(cluster),
        *_resizes(cluster),
        *_gpus(await _read_gpus(cluster)),
    ):
        yield f"# HELP gpuslice_{name} {description}\n# TYPE gpuslice_{name} gauge\n"
        lines = (f"gpuslice_{name}{{{labels}}} {value}\n" for labels, value in series)
        while text := "".join(islice(lines, _LINES_PER_TURN)):
            yield text
            await asyncio.sleep(0)


def _resizes(cluster: SchedulerState) -> Iterator[_Gauge]:
    counts = cluster.resizes.count_stages()
    series = [(f'state="{stage.name.lower()}"', counts[stage]) for stage in Stage]
    yield "pods_resizing", "Running pods whose resize has not ended, by its state.", series
    idle = Counter[str]()
    for claim in cluster.ledger.idle.values():
        idle[claim.namespace] += claim.mib * BYTES_PER_MIB
    yield "idle_memory_bytes", "What pods that are marked as idle request.", _by("namespace", idle.items())


def _gpus(rows: list[_Row]) -> Iterator[_Gauge]:
    def memory(figure: str, description: str, read: Callable[[_Row], int | None]) -> _Gauge:
        series = ((row.labels, mib * BYTES_PER_MIB) for row in rows if (mib := read(row)) is not None)
        return f"gpu_memory_{figure}_bytes", description, series

    yield memory("capacity", "The GPU's usable memory.", lambda row: row.gpu.usable_mib or None)
    yield memory("allocated", "What slices on the GPU are charged.", lambda row: row.allocated_mib)
    yield memory("free", "What new slices could have.", lambda row: row.free_mib)
    yield memory(
        "stranded",
        "Free memory too small for a typical or a waiting slice.",
        lambda row: row.stranded_mib,
    )
    info = ((f'{row.labels},compute_mode="{row.gpu.mode or ""}",state="{row.state}"', 1) for row in rows)
    yield "gpu_info", "The GPU's compute mode, and whether it is open to slices or why not.", info
    peers = ((row.labels, sum(map(bool, row.gpu.links))) for row in rows if row.gpu.wiring)
    yield "gpu_nvlink_peers", "The GPUs that NVLink joins it to. Absent on a node with no links.", peers


async def _read_gpus(cluster: SchedulerState) -> list[_Row]:
    cluster.catch_up()
    rows: list[_Row] = []
    by_model: dict[str, _Slices] = defaultdict(_Slices)
    async for names in _in_batches(cluster.ledger.node_names(), _NODES_PER_TURN):
        for node in filter(None, map(cluster.ledger.node, names)):
            rows += _read_node(cluster.policy.current, node, by_model)
    typical = {model: slices.typical() for model, slices in by_model.items()}
    too_full = await _too_full(cluster)
    async for some in _in_batches(rows, _LINES_PER_TURN):
        for row in some:
            gpu_mib, cpu_milli, memory_mib = typical.get(row.gpu.model, (0, 0, 0))
            starved = not row.node.free.covers(Resources(cpu_milli, memory_mib))
            is_leftover = row.gpu.clients and row.node.name in too_full
            if starved or is_leftover or gpu_mib > row.free_mib or row.gpu.clients >= row.gpu.max_clients:
                row.stranded_mib = row.free_mib
    return rows


async def _too_full(cluster: SchedulerState) -> set[str]:
    """The nodes that would take some waiting pod if their GPUs were empty, and lack the free memory now."""
    shapes: dict[tuple[Request, str, Offer | None], Applicant] = {}
    async for some in _in_batches(cluster.queue.waiting(), _LINES_PER_TURN):
        for pod, wait in some:
            if len(shapes) < _MOST_SHAPES and _NO_ROOM in wait.refusals:
                shapes[pod.applicant.request, pod.applicant.namespace, wait.offer] = pod.applicant
    names = set[str]()
    for (*_, offer), applicant in shapes.items():
        cluster.catch_up()
        table = cluster.placer.table
        for refusal, nodes in cluster.placer.find(applicant, table.offered(offer)).refusals():
            if refusal == _NO_ROOM:
                names.update(table.names(nodes))
        await asyncio.sleep(0)
    return names


def _read_node(policy: Policy, node: Node, by_model: dict[str, _Slices]) -> Iterator[_Row]:
    models = {gpu.uuid: gpu.model for gpu in node.gpus}
    allocated = dict.fromkeys(models, 0)
    unreadable: set[str | None] = set()
    for claim in node.claims:
        if claim.state is State.NOMINATED:  # its room is still that of the pods evicted for it
            continue
        for charge in claim.charges:
            if charge.mode is None:
                unreadable.add(charge.gpu)
            elif charge.gpu in models:
                allocated[charge.gpu] += charge.mib
                slices = by_model[models[charge.gpu]]
                slices.gpu_mib[charge.mib] += 1
                slices.cpu_milli[claim.resources.cpu_milli] += 1
                slices.memory_mib[claim.resources.memory_mib] += 1
    place = f'node="{_escaped(node.name)}",pool="{_escaped(node.traits.pool)}"'
    of_node = _closed(node, policy)
    for gpu in node.gpus:
        labels = f'{place},gpu="{_escaped(gpu.uuid)}",model="{_escaped(gpu.model)}"'
        known = not (None in unreadable or gpu.uuid in unreadable)
        yield _Row(node, gpu, labels, of_node or gpu.closed, allocated[gpu.uuid] if known else None)


def _closed(node: Node, policy: Policy) -> Cause | None:
    """Why no GPU of the node takes slices, if none does."""
    sharing = policy.for_pool(node.traits.pool).sharing_mode
    if node.traits.closed:
        return node.traits.closed.cause
    if sharing is SharingMode.DISABLED:
        return Cause.DISABLED
    if sharing is SharingMode.ENFORCED and node.traits.missing:
        return Cause.CANNOT_ENFORCE
    return Cause.CORDONED if node.cordoned else None


def _quotas(cluster: SchedulerState) -> Iterator[_Gauge]:
    quotas, used_mib = cluster.policy.current.quotas, cluster.ledger.used
    limits = _by("namespace", ((each.namespace, each.mib * BYTES_PER_MIB) for each in quotas))
    yield "quota_limit_bytes", "The most GPU memory that the namespace's slices may request.", limits
    used = ((each.namespace, used_mib.get(each.namespace, 0) * BYTES_PER_MIB) for each in quotas)
    yield "quota_used_bytes", "What they request.", _by("namespace", used)


def _fairness(cluster: SchedulerState) -> Iterator[_Gauge]:
    cluster.catch_up()
    teams, use = cluster.placer.policy.teams, cluster.placer.teams

    def memory(figure: str, description: str, mib: dict[str, int | None]) -> _Gauge:
        series = ((name, each * BYTES_PER_MIB) for name, each in mib.items() if each is not None)
        return f"team_memory_{figure}_bytes", description, _by("team", series)

    everyone = (*teams, NO_TEAM) if teams else ()
    yield memory(
        "used", "What the team is charged.", {t.name: use.mib(t, Counting.RUNNING) for t in everyone}
    )
    yield memory("guaranteed", "What it can always get.", {t.name: t.guaranteed_mib for t in teams})
    yield memory("max", "The most that it may have.", {t.name: t.max_mib for t in teams})
    yield (
        "held_gpus",
        "GPUs with room that is held for a waiting pod.",
        _by("pool", held_gpus(cluster).items()),
    )
    yield "groups_waiting", "Groups that lack nodes, by state.", _by("state", waiting_groups(cluster).items())


async def _queue(cluster: SchedulerState, counters: Counters) -> list[_Gauge]:
    now, policy = cluster.clock(), cluster.policy.current
    by_cause: Counter[str] = Counter()
    by_class = Counter(dict.fromkeys(counters.class_names(), 0))
    longest: dict[str, float] = {}
    by_team = Counter(dict.fromkeys(counters.team_names(), 0))
    of_team: dict[str, float] = {}
    async for some in _in_batches(cluster.queue.waiting(), _LINES_PER_TURN // 4):
        for pod, wait in some:
            by_class[name := counters.class_name(pod)] += 1
            longest[name] = max(longest.get(name, 0), now - pod.created_at)
            for team in teams_of(policy, pod) if policy.teams else ():
                by_team[team.name] += 1
                of_team[team.name] = max(of_team.get(team.name, 0), now - pod.created_at)
            if wait.refusals:  # an earlier leader's are not known
                by_cause[nearest_miss(wait.refusals)] += 1
    return [
        ("extender_refused_pods", "Waiting pods, by their nearest miss.", _by("cause", by_cause.items())),
        ("class_waiting_pods", "Pods that no GPU can take now.", _by("class", by_class.items())),
        ("class_longest_wait_seconds", "The age of the oldest waiting pod.", _by("class", longest.items())),
        ("team_waiting_pods", "Pods that no GPU can take now.", _by("team", by_team.items())),
        ("team_longest_wait_seconds", "The age of the oldest waiting pod.", _by("team", of_team.items())),
    ]


async def _in_batches(items: Sequence[T], count: int) -> AsyncIterator[Sequence[T]]:
    for start in range(0, len(items), count):
        yield items[start : start + count]
        await asyncio.sleep(0)


def _median(counts: Counter[int]) -> int:
    values, half = sorted(counts), counts.total() / 2
    running = accumulate(counts[value] for value in values)
    return next(value for value, seen in zip(values, running, strict=True) if seen >= half)


def _by(label: str, values: Iterable[tuple[str, float]]) -> _Series:
    return ((f'{label}="{_escaped(text)}"', value) for text, value in values)


def _escaped(text: str) -> str:
    return text.translate(_ESCAPES)
