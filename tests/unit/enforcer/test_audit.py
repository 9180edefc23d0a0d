"""The audit reads no clock to decide, so most tests run its rounds by hand. None waits in real time."""

import asyncio
from dataclasses import dataclass
from unittest.mock import Mock

import msgspec
import pytest

from gpuslice.core.policy.spec import Policy
from gpuslice.core.request import keys
from gpuslice.core.request.assignment import Slices
from gpuslice.core.request.quantity import BYTES_PER_MIB
from gpuslice.core.request.types import ComputeMode, SharingMode
from gpuslice.core.state.claim import PodRef
from gpuslice.kube.api import ApiError
from gpuslice.kube.records import Metadata
from gpuslice.kube.records.detailed_pods import DetailedPod
from gpuslice.kube.service import every
from gpuslice_enforcer.controllers import audit
from gpuslice_enforcer.controllers.audit import Auditor, Evictor
from gpuslice_enforcer.controllers.inventory import build_inventory
from gpuslice_enforcer.controllers.usage import Usage
from gpuslice_enforcer.host import cgroups, dmem
from gpuslice_enforcer.host.limits import Limits
from gpuslice_enforcer.host.nvml import NO_LIMIT, Device, DriverError, Limit
from gpuslice_enforcer.state import peaks
from gpuslice_enforcer.state.containers import Process, Tenant, Tenants
from gpuslice_enforcer.state.node import NodeState, Survey
from tests.virtual_time import in_virtual_time

GPU, GI = "GPU-a", 1024 * BYTES_PER_MIB
RIGHT, WRONG = Limit(2 * GI, 2 * GI), Limit(GI, 8 * GI)
REPAIRED, STOPPED, OVER_LIMIT = "GpuLimitRepaired", "GpuContainerStopped", "GpuMemoryOverLimit"


@dataclass(eq=False)
class FakeProcess(Process):
    alive: bool = True

    def find_cgroup(self):
        return cgroups.ROOT / self.pod.name / self.container if self.alive else None

    def kill(self):
        was_alive, self.alive = self.alive, False
        return was_alive


class Scene:
    """An auditor, and the driver and API server that it calls."""

    def __init__(self, evictor=Evictor.ENFORCER):
        self.limits, self.events, self.evicted = {}, [], []
        self.failures = {}  # the status with which each resource's next writes fail
        self.node, self.tenants, self.mps = NodeState("n", "gpuslice"), Tenants(), Mock()
        self.node.survey = Survey(devices={GPU: Device(GPU, 0, total_mib=16384, usable_mib=16384)})
        self.auditor = Auditor(self, self.node, self.tenants, Limits(self), self.mps, evictor)

    def get_limit(self, _uuid, cgroup):
        return self.limits.get(cgroup)

    def set_limit(self, _uuid, cgroup, limit):
        self.limits[cgroup] = limit

    async def call(self, _method, path, body, **_options):
        resource = path.rpartition("/")[2]
        if self.failures.get(resource):
            raise ApiError(self.failures[resource].pop(0), "no")
        if resource == "events":
            self.events.append((body["involvedObject"]["name"], body["reason"], body["message"]))
        else:
            self.evicted.append(body["deleteOptions"]["preconditions"]["uid"])

    def run(self, name, limit=None, used=0, sharing=SharingMode.ENFORCED, mode=ComputeMode.TIME_SLICING):
        process = process_of(name)
        tenant = Tenant(process, Slices("app", (GPU,), 2048, 2048, mode), sharing)
        tenant.cgroup, tenant.used_bytes = process.find_cgroup(), {GPU: used}
        self.tenants.by_id[name], self.limits[tenant.cgroup] = tenant, limit
        return tenant

    def when_over_limit(self, action):
        self.node.policy.current = Policy.model_validate({"advisory": {"overLimit": action}})

    async def rounds(self, count=1, usage=None):
        for _ in range(count):
            self.auditor.stop_unprepared()
            await self.auditor.check_limits(usage or Usage())
            await self.auditor.notify()

    def told(self):
        return [(pod, reason) for pod, reason, _ in self.events]

    def listed(self):
        return build_inventory(self.node, None, {}).over_limit


def process_of(name, **fields):
    return FakeProcess(PodRef("default", name, f"uid-{name}"), "app", **fields)


@pytest.fixture(autouse=True)
def on_misc(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)


@pytest.fixture
def scene():
    return Scene()


@pytest.mark.parametrize(
    ("limit", "used", "on_dmem"), [(WRONG, GI, False), (None, 0, False), (None, GI, True)]
)
async def test_a_wrong_limit_is_repaired_and_told_of_once(scene, monkeypatch, limit, used, on_dmem):
    monkeypatch.setattr(dmem, "in_use", lambda: on_dmem)
    monkeypatch.setattr(cgroups, "controllers", lambda _: ["dmem"])
    sound, tenant = scene.run("sound", RIGHT, GI), scene.run("p", limit, used)
    await scene.rounds(3)
    assert (scene.limits[tenant.cgroup], tenant.process.alive) == (RIGHT, True)
    assert scene.auditor.verified == {(sound, GPU): True, (tenant, GPU): True}
    assert scene.told() == [("p", REPAIRED)]


async def test_on_misc_a_container_that_took_memory_with_no_limit_is_stopped(scene):
    tenant = scene.run("p", None, GI)
    await scene.rounds(3)
    assert (tenant.process.alive, scene.auditor.verified) == (False, {(tenant, GPU): False})
    message = "Container app: it was stopped, because it took memory on GPU-a while it had no limit."
    assert scene.events == [("p", STOPPED, message)]


async def test_a_container_whose_repair_does_not_hold_is_stopped(scene):
    tenant, scene.set_limit = scene.run("p", WRONG), Mock()
    await scene.rounds()
    assert (tenant.process.alive, scene.told()) == (False, [("p", STOPPED)])


@pytest.mark.parametrize(("limit", "survives"), [(RIGHT, True), (WRONG, False)])
async def test_a_nested_cgroup_must_have_its_containers_limit(scene, limit, survives):
    tenant = scene.run("p", RIGHT)
    scene.limits[tenant.cgroup / "child"] = limit
    await scene.rounds(usage=Usage(nested={(tenant, GPU, tenant.cgroup / "child")}))
    assert tenant.process.alive == survives


async def test_an_mps_client_is_drained_first_and_told_even_if_that_ends_it(scene):
    tenant = scene.run("p", None, GI, mode=ComputeMode.SM_SHARING)
    scene.mps.drain.side_effect = lambda _cgroup: tenant.process.kill()
    await scene.rounds()
    scene.mps.drain.assert_called_once_with(tenant.cgroup)
    assert scene.told() == [("p", STOPPED)]


async def test_a_driver_that_gives_no_answer_costs_no_container(scene):
    tenant, scene.get_limit = scene.run("p", RIGHT, GI), Mock(side_effect=DriverError(999, "unknown"))
    await scene.rounds(3)
    assert (tenant.process.alive, scene.auditor.verified, scene.events) == (True, {(tenant, GPU): False}, [])


async def test_a_limit_that_an_earlier_container_left_is_cleared(scene):
    process = process_of("whole")
    scene.limits[process.find_cgroup()] = WRONG
    scene.tenants.uncapped.append(process)
    answering, scene.node.survey = scene.node.survey, Survey(problem="it is being reloaded")
    await scene.auditor.clear_inherited_limits()
    assert scene.limits[process.find_cgroup()] == WRONG
    scene.node.survey = answering
    await scene.auditor.clear_inherited_limits()
    await scene.rounds(2)
    assert scene.limits[process.find_cgroup()] == NO_LIMIT
    assert scene.told() == [("whole", REPAIRED)]


async def test_an_unprepared_container_is_stopped_only_once_it_is_known_to_be_ours(scene):
    scene.tenants.unprepared = {"a": process_of("unknown"), "b": process_of("borrower", borrows=True)}
    await scene.rounds(2)
    assert scene.told() == [("borrower", STOPPED)]
    scene.node.metadata = Metadata(labels={keys.DEDICATED: "true"})
    await scene.rounds(2)
    assert scene.told() == [("borrower", STOPPED), ("unknown", STOPPED)]


@pytest.mark.parametrize(
    ("action", "evictor", "listed", "evicted"),
    [
        ("report", Evictor.ENFORCER, None, []),
        ("report", Evictor.EXTENDER, None, []),
        ("evict", Evictor.ENFORCER, ("uid-greedy",), ["uid-greedy"]),
        ("evict", Evictor.EXTENDER, ("uid-greedy",), []),
        ("evict", Evictor.NONE, None, []),
    ],
)
async def test_an_advisory_pod_past_its_limit_is_told_once_and_left_to_the_evictor(
    action, evictor, listed, evicted
):
    scene = Scene(evictor)
    scene.when_over_limit(action)
    scene.run("greedy", used=3 * GI, sharing=SharingMode.ADVISORY)
    scene.run("modest", used=2 * GI, sharing=SharingMode.ADVISORY)
    scene.run("enforced", RIGHT, used=3 * GI)
    await scene.rounds(3)
    assert (scene.listed(), scene.evicted, scene.told()) == (listed, evicted, [("greedy", OVER_LIMIT)])
    assert ("the pod is evicted" in scene.events[0][2]) == bool(listed)


async def test_a_pod_is_listed_only_while_it_is_past_its_limit():
    scene = Scene(Evictor.EXTENDER)
    scene.when_over_limit("evict")
    tenant = scene.run("p", sharing=SharingMode.ADVISORY)
    for used, listed in [(3 * GI, ("uid-p",)), (GI, None), (3 * GI, ("uid-p",))]:
        tenant.used_bytes[GPU] = used
        await scene.rounds()
        assert scene.listed() == listed
    scene.tenants.remove("p")
    await scene.rounds()
    assert scene.listed() is None


@in_virtual_time
async def test_an_eviction_that_a_budget_refuses_for_an_hour_is_told_once_and_made_once(scene):
    scene.when_over_limit("evict")
    scene.run("p", used=3 * GI, sharing=SharingMode.ADVISORY)
    scene.failures["eviction"] = [429] * 3600
    notifying = asyncio.create_task(every(1, scene.auditor.notify))
    await asyncio.sleep(3599.5)
    assert scene.evicted == []
    await asyncio.sleep(60)
    assert (scene.evicted, scene.told(), notifying.done()) == (["uid-p"], [("p", OVER_LIMIT)], False)


async def test_an_outage_of_the_api_server_delays_events_and_no_action(scene):
    scene.failures["events"] = [None, 503, 429]
    repaired, stopped = scene.run("a", WRONG), scene.run("b", None, GI)
    await scene.rounds(3)
    assert (scene.limits[repaired.cgroup], stopped.process.alive, scene.events) == (RIGHT, False, [])
    await scene.rounds(2)
    assert scene.told() == [("a", REPAIRED), ("b", STOPPED)]


async def test_an_event_that_is_refused_for_good_holds_up_no_other(scene):
    scene.failures["events"] = [403]  # as in a namespace that is being deleted
    scene.run("a", WRONG)
    scene.run("b", WRONG)
    await scene.rounds(2)
    assert scene.told() == [("b", REPAIRED)]


async def test_unsent_events_are_bounded_and_all_are_counted(scene, monkeypatch):
    monkeypatch.setattr(audit, "_MOST_UNSENT_EVENTS", 2)
    for name in "abc":
        scene.run(name, WRONG)
    await scene.rounds(2)
    assert scene.told() == [("a", REPAIRED), ("b", REPAIRED)]
    assert scene.auditor.interventions == {REPAIRED: 3, STOPPED: 0, OVER_LIMIT: 0, audit.MISSED_MPS: 0}


@pytest.mark.parametrize(
    ("peak_mib", "exit_code", "deleted", "is_told"),
    [(1984, 1, False, True), (1984, 0, False, False), (1984, 143, True, False), (600, 1, False, False)],
)
async def test_a_container_that_fails_near_its_limit_has_its_peak_told_once(
    peak_mib, exit_code, deleted, is_told
):
    scene = Scene()
    tenant = scene.run("p", RIGHT, used=peak_mib * BYTES_PER_MIB)
    await scene.rounds()
    tenant.used_bytes = {GPU: 0}
    await scene.rounds()
    scene.tenants.remove("p")
    ended = {"lastState": {"terminated": {"exitCode": exit_code, "containerID": "containerd://p"}}}
    metadata = {"uid": "uid-p", "deletionTimestamp": "2026-01-01T00:00:00Z" if deleted else None}
    pod = msgspec.convert({"metadata": metadata, "status": {"containerStatuses": [ended]}}, DetailedPod)
    scene.node.watches()[-1].put(pod)
    await scene.rounds(2)
    message = "Container app: it failed after using up to 1984Mi of GPU memory, with a limit of 2048Mi."
    assert scene.events == [("p", "GpuMemoryPeak", message)] * is_told


def test_only_the_containers_that_ended_first_have_their_peaks_forgotten(scene, monkeypatch):
    monkeypatch.setattr(peaks, "_MOST_ENDED", 2)
    kept, names = peaks.Peaks(), ("running", "first", "second", "third")
    for name in names:
        scene.run(name, used=2 * GI)
        kept.note(scene.tenants)
    scene.tenants.by_id["running"].used_bytes = {GPU: 0}
    for name in names[1:]:
        scene.tenants.remove(name)
        kept.note(scene.tenants)
    told = kept.take_failed({"uid": Mock(failed_container_ids=names)})
    assert [tenant.process.pod.name for tenant, _ in told] == ["running", "second", "third"]
