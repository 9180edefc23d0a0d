"""Tells the extender, on each pod, what only the node knows: applied sizes, recent use and idleness."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cachetools import TTLCache

from gpuslice.core.policy.follow_use import Follower
from gpuslice.core.request import keys
from gpuslice.core.request.quantity import format_mib, parse_count, to_mib
from gpuslice.core.request.resize import Changes, SlicedPod
from gpuslice.core.request.types import SharingMode
from gpuslice.core.state.claim import PodRef
from gpuslice.kube import clock, events
from gpuslice.kube.api import Api, ApiError
from gpuslice_enforcer.controllers.usage import UNMEASURED, Usage
from gpuslice_enforcer.state.containers import Sizing, Tenant, Tenants
from gpuslice_enforcer.state.node import NodeState

log = logging.getLogger(__name__)

_SECONDS_BEFORE_A_RETRY = 30  # of a write that was refused


@dataclass
class PodReporter:
    api: Api
    node: NodeState
    tenants: Tenants
    patience: float  # for how many seconds a measurement counts, should the driver hang
    _usage: Usage = field(default_factory=Usage)
    _followed: dict[Tenant, tuple[Follower, int]] = field(default_factory=dict)  # with the request it found

    def __post_init__(self) -> None:
        self._tried: TTLCache[tuple[str, str], None] = TTLCache(10_000, _SECONDS_BEFORE_A_RETRY)

    def observe(self, usage: Usage) -> None:
        earlier, self._usage, self._followed = self._followed, usage, {}
        for tenant in self.tenants:
            pod = self.node.sliced_pod(tenant.process.pod.uid)
            granted = pod.slices(tenant.process.container) if pod and pod.follows_use() else None
            if not (pod and granted and tenant.sharing is SharingMode.ENFORCED):
                continue
            uses = [usage.readings.get((tenant, uuid), UNMEASURED).used_bytes for uuid in granted.gpus]
            if None in uses:  # so it begins again, and shrinks only after a whole window of measurements
                continue
            follower, request_mib = earlier.get(tenant, (None, 0))
            if follower is None or follower.limit_mib != granted.limit_mib:
                follower = Follower(granted.limit_mib, usage.taken_at)
                request_mib = pod.followed_mib(granted.container) or granted.request_mib
            used_mib = to_mib(max(filter(None, uses), default=0))
            found_mib = follower.next_request(request_mib, used_mib, usage.taken_at)
            may_shrink = self.node.survey.mps.accounts_memory  # or nothing could take burst memory back
            self._followed[tenant] = follower, found_mib if may_shrink else max(found_mib, request_mib)

    async def report(self) -> None:
        if not self.node.connected:  # it may not know of every container
            return
        for uid in [uid for uid, _ in self._due()]:
            # Each write is judged again just before it is sent, since the one before it took time.
            for _, changes in self._due(uid):
                await self._write(uid, changes)

    def _due(self, only: str | None = None) -> Iterator[tuple[str, Changes]]:
        by_pod = defaultdict(list)
        for tenant in self.tenants:
            by_pod[tenant.process.pod.uid].append(tenant)
        for uid in [only] if only else self.node.pods:
            facts = self.node.pods.get(uid)
            if not (facts and (facts.needs_reports or any(tenant.obstacle for tenant in by_pod[uid]))):
                continue
            if (pod := facts.sliced) and (uid, facts.version) not in self._tried:
                due = self._sizes(pod, by_pod[uid]) | self._idleness(pod, by_pod[uid])
                if changes := {key: text for key, text in due.items() if pod.annotations.get(key) != text}:
                    yield uid, changes

    def _sizes(self, pod: SlicedPod, tenants: Sequence[Tenant]) -> Changes:
        due: Changes = {}
        by_name = {tenant.process.container: tenant for tenant in tenants}
        for granted in pod.assignment:
            name, tenant = granted.container, by_name.get(granted.container)
            # A container that does not run will be created with the granted size.
            if tenant is None or (tenant.sizing is Sizing.SETTLED and tenant.slices.sizes == granted.sizes):
                due |= {keys.RESIZING_FROM.format(name): None, keys.RESIZE_WAITS.format(name): None}
            elif tenant.obstacle and tenant.obstacle_to == granted.sizes:
                due[keys.RESIZE_WAITS.format(name)] = tenant.obstacle
            if not pod.follows_use():
                due[keys.FOLLOWED_REQUEST.format(name)] = None
            elif tenant in self._followed:
                follower, mib = self._followed[tenant]
                is_news = mib != (pod.followed_mib(name) or granted.request_mib)
                if is_news and follower.limit_mib == granted.limit_mib:
                    due[keys.FOLLOWED_REQUEST.format(name)] = format_mib(mib)
        return due

    def _idleness(self, pod: SlicedPod, tenants: Sequence[Tenant]) -> Changes:
        """A pod is idle when all of its slices are known to have been."""
        seconds, usage = parse_count(pod.annotations.get(keys.IDLE_SECONDS, "")), self._usage
        if not seconds or self.node.survey.problem or time.monotonic() > usage.taken_at + self.patience:
            return {keys.IDLE_SINCE: None}
        readings = (
            usage.readings.get((each, uuid), UNMEASURED) for each in tenants for uuid in each.slices.gpus
        )
        idle_seconds = min((reading.idle_seconds or 0 for reading in readings), default=0)
        if idle_seconds < seconds:
            return {keys.IDLE_SINCE: None}
        return {
            keys.IDLE_SINCE: pod.annotations.get(keys.IDLE_SINCE)
            or clock.stamp(self.node.clock() - idle_seconds)
        }

    async def _write(self, uid: str, changes: Changes) -> None:
        """Through the pod's status, which cannot change its spec."""
        facts = self.node.pods[uid]
        ref, patch = facts.ref, {"uid": uid, "resourceVersion": facts.version, "annotations": changes}
        try:
            await self.api.patch(f"{ref.path}/status", {"metadata": patch})
        except ApiError as error:
            if not error.is_refusal and error.status != 409:
                raise
            if error.status not in (404, 409):  # after those, the watch has news
                log.warning("could not report on %s: %s", ref, error)
            changes = {}
        self._tried[uid, facts.version] = None
        if facts.sliced:
            await self._tell(ref, facts.sliced, changes)

    async def _tell(self, ref: PodRef, pod: SlicedPod, changes: Changes) -> None:
        source = "gpuslice-enforcer"
        for granted in pod.assignment:
            name, size = granted.container, format_mib(granted.request_mib)
            if pod.followed_mib(name):  # there would be too many to read
                continue
            if keys.RESIZING_FROM.format(name) in changes:
                message = f"Container {name} now has {size}, with a limit of {format_mib(granted.limit_mib)}."
                await events.inform(self.api, ref, "GpuResized", message, source=source)
            elif obstacle := changes.get(keys.RESIZE_WAITS.format(name)):
                message = f"Container {name} does not have {size} yet: {obstacle}."
                await events.warn(self.api, ref, "GpuResizeWaiting", message, source=source)
        if since := changes.get(keys.IDLE_SINCE):
            message = (
                f"The pod has done no GPU work since {since}. Its class lets it be evicted if another pod "
                "needs its GPU memory. Save your work. Any GPU work ends this warning."
            )
            await events.warn(self.api, ref, "GpuSliceIdle", message, source=source)
