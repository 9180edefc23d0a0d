"""Takes one look at everything on the node that is slow to ask. It blocks, so it runs in a thread."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuslice.core.request import keys
from gpuslice.core.request.quantity import parse_quantity, to_mib
from gpuslice.core.state.inventory import NO_MEMORY_SIZE
from gpuslice_enforcer.host import cdi, dmem, kubelet, toolkit
from gpuslice_enforcer.host.driver_directory import find as find_driver
from gpuslice_enforcer.host.limits import Limits
from gpuslice_enforcer.host.mps import TOO_OLD, Mps, MpsState
from gpuslice_enforcer.host.nvlinks import read_links
from gpuslice_enforcer.host.nvml import Device, Driver, DriverError
from gpuslice_enforcer.state.node import NodeState, Survey

log = logging.getLogger(__name__)

_FIRST_DRIVER_WITH_MPS_V3 = 615
_SURVEYS_PER_READING_OF_LINKS = 12  # it takes hundreds of calls, and links seldom change
_SMALLEST_MIB, _LARGEST_MIB = 256, 2**24  # below that, the label's unit was forgotten


@dataclass
class Surveyor:
    node: NodeState
    driver: Driver
    limits: Limits
    mps: Mps
    kubelet_socket: Path
    cdi_directories: Sequence[Path]
    driver_directory: Path | None = None
    _proven: set[str] = field(default_factory=set)  # GPUs that passed the probe
    _links_age: int = 0  # in surveys
    _kubelet_is_silent: bool = False

    def take(self, last: Survey) -> Survey:
        try:
            version, devices, missing = self._ask_driver()
        except DriverError as error:
            self._proven.clear()
            if last.problem != str(error):
                log.error("the NVIDIA driver does not answer: %s", error)
            mps = MpsState("the NVIDIA driver does not answer")
            return Survey(taken_at=time.monotonic(), problem=str(error), offers=last.offers, mps=mps)
        offers = self._ask_kubelet(devices, last.offers)
        if any(map(_lacks_size, devices)):
            devices, missing = self._sized_by_label(devices)
        survey = Survey(
            taken_at=time.monotonic(),
            driver=version,
            devices={device.uuid: device for device in devices},
            links=self._links(devices, last),
            offers=offers,
            mps=self._look_at_mps(version),
        )
        if self.node.inventory_only:
            return survey
        if missing and missing != last.missing:
            log.warning("this node cannot enforce memory limits: %s", missing)
        return replace(
            survey,
            missing=missing,
            backend=None if missing else "dmem" if dmem.in_use() else "misc",
            enables_dmem=self.limits.enables_dmem,
            cdi_names=cdi.find_names(self.cdi_directories, devices, version),
            has_cdi_specs=bool(cdi.find_names(self.cdi_directories, devices)),
            toolkit=toolkit.read(),
            host_driver=find_driver(self.driver_directory) if self.driver_directory else None,
        )

    def _ask_kubelet(self, devices: Sequence[Device], last: kubelet.Offers) -> kubelet.Offers:
        """A kubelet that is restarting has not given its GPUs up, so silence changes nothing."""
        node, socket = self.node, self.kubelet_socket
        try:
            offers = kubelet.read_offers(socket, node.namespace, node.holder_namespace, last, devices)
        except kubelet.KubeletError as error:
            if not self._kubelet_is_silent:
                fix = "If this lasts, check the chart's nodes.kubeletDirectory, or --kubelet-socket"
                log.warning("the kubelet does not list its GPUs at %s: %s. %s", socket, error, fix)
            self._kubelet_is_silent = True
            return last
        if self._kubelet_is_silent:
            log.info("the kubelet lists its GPUs again")
        self._kubelet_is_silent = False
        return offers

    def _links(self, devices: Sequence[Device], last: Survey) -> dict[str, dict[str, int]]:
        def states(some: Iterable[Device]) -> set[tuple[str, bool]]:
            return {(each.uuid, each.total_mib is None) for each in some}  # a lost GPU has no size

        self._links_age += 1
        is_recent = self._links_age < _SURVEYS_PER_READING_OF_LINKS
        if is_recent and states(devices) == states(last.devices.values()):
            return last.links
        self._links_age = 0
        return read_links(device.uuid for device in devices if device.takes_limits)

    def _sized_by_label(self, devices: Sequence[Device]) -> tuple[list[Device], str]:
        """GPUs that use the machine's own memory have the size that an admin gives, and take no limits."""
        cause = NO_MEMORY_SIZE
        text = self.node.metadata.labels.get(keys.GPU_MEMORY) if self.node.metadata else None
        mib = to_mib(parse_quantity(text or "") or 0)
        if not _SMALLEST_MIB <= mib <= _LARGEST_MIB:
            fault = f"{text!r} is not one" if text else "it has none"
            cause += f", and the label {keys.GPU_MEMORY} should give one such as 96Gi, but {fault}"
            return list(devices), cause
        sized = [
            replace(each, total_mib=mib, usable_mib=mib) if _lacks_size(each) else each for each in devices
        ]
        return sized, cause

    def _ask_driver(self) -> tuple[str, list[Device], str | None]:
        """Its version, its devices, and the prerequisite that enforcement lacks."""
        proven = self._proven.copy()
        version, devices = self.driver.survey()
        missing = None if self.node.inventory_only else self._probe(devices)
        if self._proven - proven:  # until the probe cleared it, a limit on our cgroup passed for a GPU's size
            version, devices = self.driver.survey()
        return version, devices, missing

    def _look_at_mps(self, driver_version: str) -> MpsState:
        """The version only explains a failure, so that nobody looks for it in the MPS pod."""
        state, major = self.mps.look(), driver_version.partition(".")[0]
        too_old = major.isdigit() and int(major) < _FIRST_DRIVER_WITH_MPS_V3
        return MpsState(TOO_OLD) if state.problem and too_old and not state.legacy else state

    def _probe(self, devices: Sequence[Device]) -> str | None:
        if devices and not any(device.takes_limits for device in devices):
            return "its GPUs are in MIG mode, and the driver cannot limit memory inside an instance"
        for device in devices:
            if device.problem or not device.takes_limits:
                self._proven.discard(device.uuid)
            elif device.uuid not in self._proven:
                if missing := self.limits.probe(device):
                    return missing
                self._proven.add(device.uuid)
        return None


def _lacks_size(device: Device) -> bool:
    """A GPU in MIG mode gives its size only to the privileged, and its instances have their own."""
    return device.total_mib is None and not (device.problem or device.partitioned)
