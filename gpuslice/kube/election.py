"""Elects one replica through a Lease, without comparing any two clocks.

    the leader sends a renewal
    |-- it may start writes --|-- those may still land --|
    0                    ACT_SECONDS                the Lease's duration
      |-- a standby sees that renewal, and counts the whole duration from then --| it may take over

A leader that is cut off or frozen therefore stops by itself, and its last write is over before another
replica can lead. One that resigns puts in the Lease only as long as its writes may yet take.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import msgspec

from gpuslice.kube import clock
from gpuslice.kube.api import Api, ApiError, leases_path
from gpuslice.kube.records import Lease
from gpuslice.kube.service import Address

log = logging.getLogger(__name__)

ACT_SECONDS = 6
_RENEW_SECONDS = 1.0
_LOOK_SECONDS = 0.5
_CALL_SECONDS = 3.0


class Election:
    def __init__(self, api: Api, namespace: str, name: str, address: Address, landing_seconds: int) -> None:
        """`landing_seconds` is the longest that a leader's write can take to land, once started."""
        self._api = api
        self._name = name
        self._leases = leases_path(namespace)
        self._identity = f"{address}_{secrets.token_hex(4)}"  # a restarted replica is another candidate
        self._duration = ACT_SECONDS + landing_seconds
        self._stored: dict[str, Any] | None = None  # as last seen, and whole, so that an update loses nothing
        self._lease = Lease()
        self._free_at = 0.0
        self._act_until = 0.0

    def may_act(self) -> bool:
        """Ask just before each write. It reads the clock, so it is right even straight after a freeze."""
        return time.monotonic() < self._act_until

    @property
    def rival(self) -> str | None:
        """The address of the replica that holds the Lease, if that is another one."""
        address, separator, _ = self._lease.spec.holder_identity.rpartition("_")
        return address if separator and not self._is_mine else None

    async def campaign(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
        """Run `lead` in each of this replica's terms, and cancel it when the term ends."""
        while True:
            await self._try_to_hold()
            if self.may_act():
                log.info("leading, as %s", self._identity)
                async with asyncio.TaskGroup() as tasks:
                    term = tasks.create_task(lead())
                    await self._keep()
                    term.cancel()
                log.warning("no longer leading: the Lease %s could not be renewed", self._name)
            await asyncio.sleep(_LOOK_SECONDS)

    async def resign(self, landing_seconds: float) -> None:
        """Let another replica lead as soon as the writes that are under way can no longer land."""
        self._act_until = 0
        for _ in range(2):  # an abandoned renewal can get in between the read and the write
            try:
                await self._read()
                if self._is_mine:
                    await self._write(holder="", seconds=math.ceil(landing_seconds))
                    log.info("handed over the Lease %s", self._name)
                return
            except ApiError as error:
                log.warning("could not hand over the Lease %s: %s", self._name, error)

    async def follow(self) -> NoReturn:
        """Keep `rival` true, without standing."""
        while True:
            try:
                await self._read()
            except ApiError as error:
                log.warning("could not read the Lease %s: %s", self._name, error)
            await asyncio.sleep(_LOOK_SECONDS)

    @property
    def _is_mine(self) -> bool:
        return self._lease.spec.holder_identity == self._identity

    async def _keep(self) -> None:
        while self.may_act():
            try:
                async with asyncio.timeout(self._act_until - time.monotonic()):
                    await asyncio.sleep(_RENEW_SECONDS)
                    await self._try_to_hold(renew_only=True)
            except TimeoutError:
                self._act_until = 0

    async def _try_to_hold(self, *, renew_only: bool = False) -> None:
        try:
            await self._read()
            sent_at = time.monotonic()
            if self._is_mine or (sent_at >= self._free_at and not renew_only):
                await self._write(self._identity, self._duration)
                self._act_until = sent_at + ACT_SECONDS
        except ApiError as error:
            if error.status != 409:  # another replica was quicker
                log.warning("could not take or renew the Lease %s: %s", self._name, error)

    async def _read(self) -> None:
        try:
            self._see(await self._api.call("GET", f"{self._leases}/{self._name}", timeout=_CALL_SECONDS))
        except ApiError as error:
            if error.status != 404:
                raise
            if self._stored:  # someone deleted it, which its holder may not know yet
                self._stored, self._lease = None, Lease()
                self._free_at = time.monotonic() + self._duration
        if not self._is_mine:
            self._act_until = 0

    def _see(self, body: bytes) -> None:
        lease = msgspec.json.decode(body, type=Lease)
        if lease.spec != self._lease.spec:
            self._free_at = time.monotonic() + lease.spec.lease_duration_seconds
        self._stored, self._lease = msgspec.json.decode(body), lease

    async def _write(self, holder: str, seconds: int) -> None:
        """The API server refuses this if the Lease has changed since it was read."""
        now = clock.stamp(self._api.clock(), "microseconds")
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": seconds or None,
            "acquireTime": self._lease.spec.acquire_time if self._is_mine else now,
            "renewTime": now,
        }
        method, path = ("PUT", f"{self._leases}/{self._name}") if self._stored else ("POST", self._leases)
        lease = {**(self._stored or {"metadata": {"name": self._name}}), "spec": spec}
        self._see(await self._api.call(method, path, lease, timeout=_CALL_SECONDS))
