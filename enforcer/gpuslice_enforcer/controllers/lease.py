"""The node's Lease. It vouches for the inventory, and decides which of two enforcers speaks for the node.

An upgrade runs two for a while. The younger one takes the Lease as soon as it is ready, and the older one
then writes nothing, not even when it leaves. If the younger one fails, the older one takes over again.

The watch can lag. So each write names the Lease that it replaces, and fails if that is out of date.
"""

import asyncio
import time
from functools import cached_property

import msgspec

from gpuslice.kube import clock
from gpuslice.kube.api import JSON_PATCH, MERGE_PATCH, Api, ApiError, Page, ignoring, leases_path
from gpuslice.kube.records import Lease, Metadata
from gpuslice.kube.watch import watch_one
from gpuslice_enforcer.state.node import NodeState

_HOLDER_PREFIX = "gpuslice-enforcer@"
_RENEWALS_PER_LEASE = 4
_decode = msgspec.json.Decoder(Lease).decode


class NodeLease:
    def __init__(self, api: Api, node: NodeState, seconds: int, changed: asyncio.Event) -> None:
        self.seconds = seconds
        self._api = api
        self._node = node
        self._leases = leases_path(node.namespace)
        self._path = f"{self._leases}/{node.name}"
        self._started_at = time.monotonic()
        self._renewed_at: float | None = None
        self._seen = Lease()
        self._seen_at = 0.0
        self._lost = False  # since our last renewal, it was ended, deleted or renewed by another
        self.watch = watch_one(self._leases, node.name, Lease, self._hear, after_batch=changed.set)

    @cached_property
    def _holder(self) -> str:
        """A younger one sorts later. It is first needed once a reply has set the clock."""
        started = self._node.clock() - (time.monotonic() - self._started_at)
        return f"{_HOLDER_PREFIX}{int(started * 1e9)}"

    @property
    def held_by_another(self) -> bool:
        return self._live() and self._seen.spec.holder_identity != self._holder

    @property
    def superseded(self) -> bool:
        """A younger enforcer holds the Lease, and has not missed a renewal."""
        spec = self._seen.spec
        younger = spec.holder_identity.startswith(_HOLDER_PREFIX) and spec.holder_identity > self._holder
        punctual = time.monotonic() - self._seen_at < spec.lease_duration_seconds / 2
        return younger and punctual and self._live()

    def not_ready(self) -> str | None:
        """Kubernetes stops the older enforcer once this one is ready, so it must have taken over by then."""
        return (
            "the node's Lease is not yet held" if self._renewed_at is None and not self.superseded else None
        )

    async def keep(self, owner: Metadata) -> None:
        now, last = time.monotonic(), self._renewed_at
        if last is None or self._lost or now - last >= self.seconds / _RENEWALS_PER_LEASE:
            try:
                await self._renew(owner)
            except ApiError as error:
                if error.status not in (404, 409):
                    raise
                await self.refresh()
                if self.superseded:
                    return
                await self._renew(owner)
            self._renewed_at = now

    async def refresh(self) -> None:
        """Read the Lease without waiting for the watch. An enforcer may list Leases, but not get one."""
        named = {"fieldSelector": f"metadata.name={self._node.name}"}
        reply = await self._api.call("GET", self._leases, params=named, timeout=3)
        items = msgspec.json.decode(reply, type=Page).items
        self._put(_decode(items[0]) if items else None)

    async def release(self) -> bool:
        """Stop new slices from coming now, rather than when the Lease runs out. True if it was still ours."""
        released = False
        if self._renewed_at is not None:
            patch = [
                {"op": "test", "path": "/spec/holderIdentity", "value": self._holder},
                {"op": "replace", "path": "/spec/renewTime", "value": "1970-01-01T00:00:00.000000Z"},
            ]
            with ignoring(404, 422):  # it is gone, or another holder has renewed it since
                reply = await self._api.call("PATCH", self._path, patch, content_type=JSON_PATCH, timeout=3)
                self._hear(_decode(reply))
                released = True
            self._renewed_at = None
        return released

    async def _renew(self, node: Metadata) -> None:
        version = self._seen.metadata.resource_version
        lease = {
            "metadata": {
                "name": node.name,
                "resourceVersion": version,
                # Owned by the Node, so that it goes when the Node does.
                "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}],
            },
            "spec": {
                "holderIdentity": self._holder,
                "leaseDurationSeconds": self.seconds,
                "renewTime": clock.stamp(self._node.clock(), "microseconds"),
            },
        }
        if version:
            reply = await self._api.call("PATCH", self._path, lease, content_type=MERGE_PATCH)
        else:
            reply = await self._api.call("POST", self._leases, lease)
        self._hear(_decode(reply))

    def _hear(self, lease: Lease | None) -> None:
        """Events and replies overtake each other. Only `refresh` goes back, as a restored etcd does."""
        if lease is None or _version(lease) >= _version(self._seen):
            self._put(lease)

    def _put(self, seen: Lease | None) -> None:
        self._seen, self._seen_at = seen or Lease(), time.monotonic()
        self._lost = self._seen.spec.holder_identity != self._holder or not self._live()

    def _live(self) -> bool:
        return (self._seen.expiry or 0) > self._node.clock()


def _version(lease: Lease) -> int:
    return int(lease.metadata.resource_version or 0)
