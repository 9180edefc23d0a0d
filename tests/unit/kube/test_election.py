import asyncio
import time

import msgspec
import pytest

from gpuslice.kube.api import ApiError
from gpuslice.kube.election import ACT_SECONDS, Election
from gpuslice.kube.service import Address
from tests.virtual_time import in_virtual_time

LANDING = 4


class Replica:
    """A candidate, and its own connection to a store of one Lease."""

    clock = time.time

    def __init__(self, store, host):
        self.store, self.cut_off, self.leading = store, False, False
        self.acted = []
        self.election = Election(self, "ns", "lease", Address(host, 1), LANDING)
        self.task = asyncio.create_task(self.election.campaign(self.lead))

    async def lead(self):
        self.leading = True
        try:
            while True:
                if self.election.may_act():
                    self.acted.append(time.monotonic())
                await asyncio.sleep(0.05)
        finally:
            self.leading = False

    async def call(self, method, _path, body=None, *, timeout):
        await asyncio.sleep(timeout if self.cut_off else 0.01)
        if self.cut_off:
            raise ApiError(None, "timed out")
        if method != "POST" and not self.store:
            raise ApiError(404, "not found")
        if method != "GET":
            version = self.store.get("metadata", {}).get("resourceVersion")
            if body["metadata"].get("resourceVersion") != version:
                raise ApiError(409, "conflict")
            self.store["spec"] = {key: value for key, value in body["spec"].items() if value is not None}
            self.store["metadata"] = {"resourceVersion": str(int(version or 0) + 1)}
        return msgspec.json.encode(self.store)


async def leader_and_standby():
    store = {}
    replicas = Replica(store, "a"), Replica(store, "b")
    await asyncio.sleep(30)
    return sorted(replicas, key=lambda replica: not replica.leading)


@in_virtual_time
async def test_of_two_that_start_together_one_leads_for_good_and_the_other_knows_where():
    leader, standby = await leader_and_standby()
    await asyncio.sleep(300)
    assert max(b - a for a, b in zip(leader.acted, leader.acted[1:], strict=False)) < 0.1
    assert (leader.leading, standby.acted, leader.election.rival) == (True, [], None)
    assert leader.store["spec"]["holderIdentity"].startswith(f"{standby.election.rival}_")


@pytest.mark.parametrize("phase", [0, 0.3, 0.6, 0.9])
@in_virtual_time
async def test_a_leader_that_is_cut_off_stops_and_its_writes_land_before_another_leads(phase):
    leader, standby = await leader_and_standby()
    await asyncio.sleep(phase)
    leader.cut_off, cut_at = True, time.monotonic()
    await asyncio.sleep(30)
    assert leader.acted[-1] <= cut_at + ACT_SECONDS
    assert leader.acted[-1] + LANDING <= standby.acted[0] <= cut_at + ACT_SECONDS + LANDING + 1.1
    leader.cut_off = False
    await asyncio.sleep(30)
    assert (leader.leading, standby.leading) == (False, True)


@in_virtual_time
async def test_a_short_outage_does_not_end_a_term():
    leader, standby = await leader_and_standby()
    leader.cut_off = standby.cut_off = True
    await asyncio.sleep(1.5)
    leader.cut_off = standby.cut_off = False
    await asyncio.sleep(30)
    assert max(b - a for a, b in zip(leader.acted, leader.acted[1:], strict=False)) < 0.1
    assert (leader.leading, standby.acted) == (True, [])


@pytest.mark.parametrize("landing", [0, 2])
@in_virtual_time
async def test_one_that_resigns_is_followed_as_soon_as_its_writes_have_landed(landing):
    leader, standby = await leader_and_standby()
    leader.task.cancel()
    await leader.election.resign(landing)
    resigned_at = time.monotonic()
    assert not leader.election.may_act()
    await asyncio.sleep(10)
    assert landing <= standby.acted[0] - resigned_at <= landing + 1.1


@in_virtual_time
async def test_deleting_the_lease_lets_nobody_lead_while_its_holder_may_still_act():
    leader, standby = await leader_and_standby()
    leader.cut_off = True
    leader.store.clear()
    await asyncio.sleep(30)
    assert standby.acted[0] >= leader.acted[-1] + LANDING
