"""Joins slices to what the enforcers measure, which is read through the API server's proxy."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set

from prometheus_client.parser import text_string_to_metric_families

from gpuslice.core.request import keys
from gpuslice.core.request.assignment import has_slices, read_slices
from gpuslice.core.request.ceiling import percent_of
from gpuslice.core.request.quantity import BYTES_PER_MIB
from gpuslice.core.request.types import Role
from gpuslice.core.request.values import BadAnnotation
from gpuslice.core.state.inventory import LEGACY_MPS_CAVEAT
from gpuslice.fleet.gpu_names import GpuNames, read_gpu_names
from gpuslice.fleet.load import VIEWER_ROLE, Fleet, pods_path
from gpuslice.fleet.view import View
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.records import Pod
from gpuslice.kube.records.detailed_pods import DetailedPod
from gpuslice.terminal.words import some_of

_ENFORCERS = "app.kubernetes.io/name=gpuslice,app.kubernetes.io/component=enforcer"
_DEFAULT_PORT = 9402
_AT_ONCE, _SECONDS_EACH, _SECONDS_IN_ALL = 32, 5, 30
_METRICS = (
    "gpuslice_slice_memory_used_bytes",
    "gpuslice_slice_memory_peak_bytes",
    "gpuslice_slice_compute_ratio",
    "gpuslice_slice_limit_verified",
    "gpuslice_slice_compute_ceiling_verified",
    "gpuslice_slice_legacy_mps",
)

_LABELS = ("namespace", "pod", "container", "gpu")
_Figures = dict[tuple[str, ...], float]  # by metric and those labels


class SliceUse(View):
    """A figure that was not measured is None, never zero."""

    namespace: str
    pod: str
    container: str
    node: str
    gpu: str
    sharing_mode: str | None
    request_mib: int
    limit_mib: int
    used_mib: int | None = None
    peak_mib: int | None = None
    compute_ratio: float | None = None
    limit_verified: bool | None = None
    gpu_name: str = ""
    max_compute: float | None = None  # its compute ceiling, after rounding
    ceiling_verified: bool | None = None
    legacy_mps: bool = False


class Usage(View):
    slices: list[SliceUse]
    notes: list[str]


async def measure(api: Api, install_namespace: str, pods: Iterable[Pod], fleet: Fleet | None = None) -> Usage:
    """Only the enforcers of these pods' nodes are asked. A `fleet` spares listing all enforcers and nodes."""
    notes: list[str] = []
    slices = [each for pod in pods for each in _slices_of(pod, notes)]
    slices.sort(key=lambda each: (each.namespace, each.pod))
    figures: _Figures = {}
    nodes = {each.node for each in slices}
    try:
        found = await _find_enforcers(api, install_namespace, nodes, fleet)
        failures = await _ask_enforcers(api, install_namespace, nodes, found, figures)
        notes += _explain(failures)
    except ApiError as error:
        if error.status != 403:
            raise
        notes.append(
            "Use is unknown, because you may not read the enforcers' metrics. "
            f"The Role {VIEWER_ROLE}, in the namespace {install_namespace}, would add use, peak and compute."
        )
    if fleet:
        names = GpuNames(*(fleet.nodes[name] for name in nodes & fleet.nodes.keys()))
    else:
        names = await read_gpu_names(api, nodes)
    for each in slices:
        each.gpu_name = names[each.gpu]
        used, peak, each.compute_ratio, verified, capped, legacy = (
            figures.get((metric, each.namespace, each.pod, each.container, each.gpu)) for metric in _METRICS
        )
        each.used_mib, each.peak_mib = _mib(used), _mib(peak)
        each.limit_verified = None if verified is None else verified == 1
        each.ceiling_verified, each.legacy_mps = None if capped is None else capped == 1, legacy == 1
    if advisory := sorted({each.node for each in slices if each.legacy_mps}):
        notes.append(f"The sm-sharing slices on {some_of(advisory)} are advisory: {LEGACY_MPS_CAVEAT}.")
    return Usage(slices, notes)


def _slices_of(pod: Pod, notes: list[str]) -> Iterator[SliceUse]:
    meta, node = pod.metadata, pod.spec.node_name
    if not (node and has_slices(meta.annotations)):
        return
    sharing = meta.annotations.get(keys.SHARING_MODE)
    for container in pod.containers():
        if container.role is Role.INIT and pod.status.phase == "Running":
            continue  # it has ended
        try:
            slices = read_slices(meta.annotations, container.name)
        except BadAnnotation as error:
            notes.append(f"The assignment of {pod.ref} cannot be read: {error}")
            return
        if slices:
            sizes = slices.request_mib, slices.limit_mib
            ceiling = percent_of(slices.max_compute) / 100 or None
            for gpu in slices.gpus:
                yield SliceUse(
                    meta.namespace, meta.name, container.name, node, gpu, sharing, *sizes, max_compute=ceiling
                )


async def _find_enforcers(
    api: Api, namespace: str, nodes: Set[str], fleet: Fleet | None
) -> list[DetailedPod]:
    async def listed(also: str) -> list[DetailedPod]:
        running = f"status.phase=Running{also}"
        return await api.items(
            pods_path(namespace), DetailedPod, labelSelector=_ENFORCERS, fieldSelector=running
        )

    if not nodes:
        return []
    if not fleet:
        return await listed(f",spec.nodeName={min(nodes)}" if len(nodes) == 1 else "")
    names = (
        pod.metadata.name
        for pod in fleet.pods.values()
        if pod.spec.node_name in nodes
        and pod.metadata.namespace == namespace
        and pod.metadata.labels.get(keys.COMPONENT) == "enforcer"
    )
    found = await asyncio.gather(*(listed(f",metadata.name={name}") for name in names))
    return [enforcer for each in found for enforcer in each]


async def _ask_enforcers(
    api: Api, namespace: str, nodes: Set[str], found: Iterable[DetailedPod], figures: _Figures
) -> dict[str, str]:
    """Add to `figures`, and return what went wrong, by node. Raise ApiError if it is the caller's rights."""
    enforcers: dict[str, list[DetailedPod]] = defaultdict(list)
    # During an upgrade a node has two. The older has watched for longer, so it knows the peaks.
    for enforcer in sorted(found, key=lambda each: each.metadata.creation_timestamp or ""):
        enforcers[enforcer.spec.node_name].append(enforcer)
    absent = f"the namespace {namespace} has no enforcer running there"
    failures = {
        node: "its enforcer did not answer in time" if node in enforcers else absent for node in nodes
    }
    queue = iter(sorted(nodes & enforcers.keys()))

    async def ask(node: str) -> None:
        for enforcer in enforcers[node]:
            try:
                figures.update(_parse(await api.call("GET", _metrics_path(enforcer), timeout=_SECONDS_EACH)))
            except ApiError as error:
                if error.status == 403:
                    raise
                answer = f"the API server answered {error.status}" if error.status else "there was no answer"
                failures[node] = f"its enforcer cannot be reached ({answer})"
            except ValueError:
                failures[node] = "its enforcer's metrics cannot be read"
            else:
                del failures[node]
                return

    async def work() -> None:
        for node in queue:
            await ask(node)

    workers = asyncio.gather(*(work() for _ in range(_AT_ONCE)), return_exceptions=True)
    with contextlib.suppress(TimeoutError):
        for error in filter(None, await asyncio.wait_for(workers, _SECONDS_IN_ALL)):
            raise error
    return failures


def _metrics_path(enforcer: DetailedPod) -> str:
    ports = (port for container in enforcer.spec.containers for port in container.ports)
    number = next((port.container_port for port in ports if port.name == "metrics"), _DEFAULT_PORT)
    return f"{enforcer.ref.path}:{number}/proxy/metrics"


def _parse(body: bytes) -> _Figures:
    wanted = "\n".join(line for line in body.decode().split("\n") if line.startswith(_METRICS))
    return {
        (sample.name, *(sample.labels.get(label, "") for label in _LABELS)): float(sample.value)
        for family in text_string_to_metric_families(wanted + "\n")
        for sample in family.samples
        if math.isfinite(sample.value)
    }


def _explain(failures: dict[str, str]) -> Iterator[str]:
    nodes_of: dict[str, list[str]] = defaultdict(list)
    for node, failure in sorted(failures.items()):
        nodes_of[failure].append(node)
    for failure, nodes in nodes_of.items():
        yield f"Use on {some_of(nodes)} is unknown: {failure}. `gpuslice doctor` checks the enforcers."


def _mib(size_bytes: float | None) -> int | None:
    return None if size_bytes is None else math.ceil(size_bytes / BYTES_PER_MIB)
