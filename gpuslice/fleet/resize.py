"""Asks for another size for a running pod's slice, and waits for the outcome."""

import asyncio
import time
from collections.abc import Callable
from urllib.parse import quote

from msgspec import Struct, field

from gpuslice.core.request import keys
from gpuslice.core.request.quantity import format_mib, to_mib
from gpuslice.core.request.resize import Changes, Progress, SlicedPod, Stage
from gpuslice.core.request.values import BadAnnotation, read_size_with_unit
from gpuslice.fleet.load import pods_path
from gpuslice.kube.api import Api
from gpuslice.kube.records import Pod
from gpuslice.terminal.errors import Failure

APPLIED = "Applied"
_SECONDS_BETWEEN_LOOKS = 0.25  # it polls, so that it needs no right to watch


class Outcome(Struct):
    namespace: str
    pod: str
    container: str
    state: str  # a Stage, or APPLIED
    reason: str
    wanted_mib: int = field(name="wantedMiB")
    request_mib: int = field(name="requestMiB")  # as granted
    limit_mib: int = field(name="limitMiB")

    def sentence(self, told: Progress | None = None) -> str:
        """It does not repeat what the reader was last `told` while waiting."""
        if self.state == APPLIED:
            return (
                f"Container {self.container} of {self.namespace}/{self.pod} now has "
                f"{format_mib(self.request_mib)}, with a limit of {format_mib(self.limit_mib)}."
            )
        stage = Stage(self.state)
        progress = Progress(self.container, stage, format_mib(self.wanted_mib), self.reason)
        sentence = "Time is up, and the resize stays requested." if progress == told else progress.sentence()
        if stage is Stage.INFEASIBLE:
            return f"{sentence} Nothing was changed."
        return f"{sentence} To follow it, run: gpuslice why -n {self.namespace} {self.pod}"


def read_mib(size: str) -> int:
    try:
        return to_mib(read_size_with_unit("SIZE", size.strip()))
    except BadAnnotation as error:
        raise Failure(str(error).removeprefix("SIZE: ")) from None


async def resize(
    api: Api,
    namespace: str,
    name: str,
    container: str | None,
    mib: int,
    *,
    seconds: float,
    on_news: Callable[[Progress], None],
) -> Outcome:
    """Wait at most `seconds` until the size is in force or infeasible. An infeasible one is taken back."""
    if (pod := await api.get(f"{pods_path(namespace)}/{quote(name, safe='')}", Pod)) is None:
        raise Failure(
            f"the namespace {namespace} has no pod {name}. Give a pod's own name, and its namespace"
        )
    before = _sliced(pod)
    container = _choose(pod, before, container)
    changes: Changes = {keys.CONTAINER_RESIZE.format(container): format_mib(mib)}
    if container == before.target:  # the two keys would have to agree
        changes = dict.fromkeys(changes) | {keys.RESIZE: format_mib(mib)}
    await _annotate(api, pod, changes)

    deadline, told = time.monotonic() + seconds, None
    while True:
        latest = await api.get(pod.ref.path, Pod)
        if latest is None or latest.key != pod.key:
            raise Failure(f"{pod.ref} was deleted before it was resized")
        sliced = _sliced(latest)
        if sliced.wanted().get(container) != mib or not (slices := sliced.slices(container)):
            raise Failure(
                f"someone else has changed the wanted size of {pod.ref}. Run gpuslice why to see it"
            )
        ours = (
            each for each in sliced.progress() if (each.container, each.size) == (container, format_mib(mib))
        )
        progress = next(ours, None)
        if progress and progress.stage is Stage.INFEASIBLE:
            await _annotate(api, pod, {key: before.annotations.get(key) for key in changes})
        if not progress or progress.stage is Stage.INFEASIBLE or time.monotonic() >= deadline:
            state, reason = (progress.stage, progress.reason) if progress else (APPLIED, "")
            return Outcome(namespace, name, container, state, reason, mib, *slices.sizes)
        if progress.reason and progress != told:
            on_news(told := progress)
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)


def _sliced(pod: Pod) -> SlicedPod:
    if pod.finished or pod.metadata.deletion_timestamp:
        raise Failure(f"{pod.ref} has ended or is being deleted, so it cannot be resized")
    if not pod.spec.node_name:
        raise Failure(f"{pod.ref} is not on a node yet. Change its request instead")
    if (sliced := pod.sliced()) is None:
        raise Failure(f"{pod.ref} has no GPU slice. Run gpuslice why to see what it has")
    return sliced


def _choose(pod: Pod, sliced: SlicedPod, container: str | None) -> str:
    names = [each.container for each in sliced.assignment]
    if container in names or (container is None and len(names) == 1):
        return container or names[0]
    problem = f"no slice for a container {container}" if container else "several containers with slices"
    raise Failure(f"{pod.ref} has {problem}. Give -c with one of: {', '.join(names)}")


async def _annotate(api: Api, pod: Pod, changes: Changes) -> None:
    await api.patch(pod.ref.path, {"metadata": {"uid": pod.key, "annotations": changes}})
