"""Closes a GPU as soon as the driver reports a fatal Xid, and opens it after a quiet time.

No event says that a GPU has recovered. One that needs a reset stays closed because each survey finds that.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from dataclasses import dataclass, field, replace

from gpuslice.core.request import keys
from gpuslice.core.state.inventory import BadInventory, Fault, read_inventory
from gpuslice_enforcer.host.nvml import Device
from gpuslice_enforcer.host.xids import FATAL, HealthEvent, HealthEvents
from gpuslice_enforcer.state.node import NodeState, Survey

log = logging.getLogger(__name__)

_SECONDS_PER_WAIT = 0.5  # an enforcer that is told to stop sits one out
_SECONDS_PER_FAULT = 10  # Xids come in bursts. The first names the cause, and each would rewrite the Node


@dataclass
class FaultWatcher:
    node: NodeState
    quiet_seconds: float
    news: asyncio.Event  # set when the inventory must be written at once
    counts: Counter[tuple[str, int]] = field(default_factory=Counter)  # by GPU and Xid
    _events: HealthEvents = field(default_factory=HealthEvents)
    _faults: dict[str, Fault] = field(default_factory=dict)
    _has_inherited: bool = False

    async def listen(self) -> None:
        gpus = {uuid for uuid, device in self.node.survey.devices.items() if not device.instance}
        if event := await asyncio.to_thread(self._events.wait, gpus, _SECONDS_PER_WAIT):
            self.note(event)

    def note(self, event: HealthEvent) -> None:
        uuid, xid = event
        if xid is None:
            self.node.changed.set()
            return
        self.counts[uuid, xid] += 1
        if xid not in FATAL:
            return
        now, last = int(self.node.clock()), self._faults.get(uuid)
        if last is None or now - last.at >= min(_SECONDS_PER_FAULT, self.quiet_seconds / 2):
            log.error("%s takes no slices, because of Xid %d: %s", uuid, xid, FATAL[xid])
            self._faults[uuid] = Fault(xid=xid, at=now)
            # The next survey may never end, since a faulty GPU can hang the driver.
            self.node.survey = self.marked(self.node.survey)
            self.news.set()

    def marked(self, survey: Survey) -> Survey:
        """The survey, with what events have told of each GPU."""
        for uuid, fault in list(self._faults.items()):
            device = survey.devices.get(uuid)
            if self.node.clock() >= fault.at + self.quiet_seconds and device and not device.problem:
                log.info("%s has recovered from Xid %d", uuid, fault.xid)
                del self._faults[uuid]
        return replace(survey, devices={uuid: self._mark(each) for uuid, each in survey.devices.items()})

    def _mark(self, device: Device) -> Device:
        uuid = device.instance.parent if device.instance else device.uuid
        device = replace(device, sends_xids=uuid not in self._events.unsupported)
        if (fault := self._faults.get(uuid)) is None:
            return device
        cause = f"Xid {fault.xid} ({FATAL.get(fault.xid, 'a fault')})"
        polled = None if device.fault else device.problem
        return replace(device, fault=fault, problem=f"{cause}, and {polled}" if polled else cause)

    def inherit(self) -> None:
        """The driver does not repeat an event, so the last enforcer's inventory is the only record."""
        if self._has_inherited or self.node.metadata is None:
            return
        self._has_inherited = True
        with contextlib.suppress(BadInventory):
            gpus = read_inventory(self.node.metadata.annotations.get(keys.INVENTORY, "")).gpus
            self._faults = {gpu.uuid: gpu.fault for gpu in gpus if gpu.fault} | self._faults
            self.node.survey = self.marked(self.node.survey)
