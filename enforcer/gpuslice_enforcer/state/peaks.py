"""Remembers each container's peak for a while, since its metrics end with it and it may have crashed."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuslice.core.request.quantity import to_mib
from gpuslice_enforcer.state.containers import Tenant, Tenants
from gpuslice_enforcer.state.node import PodFacts

_SECONDS_FOR_THE_STATUS = 120  # to show how a container ended
_MOST_ENDED = 4096
_TELLING_SHARE = 0.5  # of the limit. One large allocation can fail well below it


class _Peak(NamedTuple):
    tenant: Tenant
    used_bytes: int
    until: float  # monotonic


class Peaks:
    def __init__(self) -> None:
        self._by_id: dict[str, _Peak] = {}

    def note(self, tenants: Tenants) -> None:
        """It writes every slice in every round, for which a TTLCache is too slow."""
        now, earlier = time.monotonic(), self._by_id
        ended = [key for key, peak in earlier.items() if key not in tenants.by_id and now < peak.until]
        self._by_id = {key: earlier[key] for key in ended[-_MOST_ENDED:]}
        for key, tenant in tenants.by_id.items():
            before = earlier[key].used_bytes if key in earlier else 0
            used_bytes = max([before, *tenant.used_bytes.values()])
            self._by_id[key] = _Peak(tenant, used_bytes, now + _SECONDS_FOR_THE_STATUS)

    def take_failed(self, pods: Mapping[str, PodFacts]) -> Iterator[tuple[Tenant, int]]:
        """The containers that failed after using much of their limit, each once, with its peak in MiB."""
        for container_id in (each for pod in pods.values() for each in pod.failed_container_ids):
            if peak := self._by_id.get(container_id):
                tenant, peak_mib = peak.tenant, to_mib(peak.used_bytes)
                if not tenant.peak_reported and peak_mib >= tenant.slices.limit_mib * _TELLING_SHARE:
                    tenant.peak_reported = True
                    yield tenant, peak_mib
