"""The node's Lease goes by the API server's clock, and by the newest state that has been heard of."""

import asyncio
from unittest.mock import AsyncMock, Mock

import msgspec
import pytest

from gpuslice.kube.api import ApiError
from gpuslice.kube.clock import seconds_of, stamp
from gpuslice.kube.records import Lease, Metadata
from gpuslice.kube.records.cluster import LeaseSpec
from gpuslice_enforcer.controllers.inventory import Reporter
from gpuslice_enforcer.controllers.lease import NodeLease
from gpuslice_enforcer.state.node import NodeState

NOON = 1_800_000_000
NODE = Metadata("n")


def held(version, started):
    spec = LeaseSpec(f"gpuslice-enforcer@{started * 10**9}", 40, stamp(NOON - 1))
    return Lease(Metadata(resource_version=str(version)), spec)


def answering(*replies):
    answers = [each if isinstance(each, ApiError) else msgspec.json.encode(each) for each in replies]
    return Mock(call=AsyncMock(side_effect=answers))


def lease_at_noon(api):
    return NodeLease(api, NodeState("n", "gpuslice", clock=lambda: NOON), 40, asyncio.Event())


async def test_an_enforcer_that_starts_with_a_slow_clock_takes_over_at_once_and_renews_with_the_true_time():
    api, node = answering(held(8, NOON)), NodeState("n", "gpuslice", clock=lambda: NOON - 600)
    lease = NodeLease(api, node, 40, asyncio.Event())
    assert (lease.held_by_another, lease.superseded) == (False, False)

    node.clock = lambda: NOON  # the reply that lists the Lease sets it
    lease.watch.put(held(7, NOON - 60))
    assert (lease.held_by_another, lease.superseded) == (True, False)

    await lease.keep(NODE)
    assert seconds_of(api.call.call_args.args[2]["spec"]["renewTime"]) == NOON


def test_a_late_event_does_not_hide_a_successor():
    lease = lease_at_noon(answering())
    lease.watch.put(held(10, NOON + 60))
    lease.watch.put(held(9, NOON - 60))
    assert lease.superseded


async def test_a_renewal_succeeds_after_etcd_is_restored_to_an_earlier_version():
    api = answering(ApiError(409, "modified"), {"metadata": {}, "items": [held(3, NOON - 60)]}, held(4, NOON))
    lease = lease_at_noon(api)
    lease.watch.put(held(900, NOON - 60))
    await lease.keep(NODE)
    assert api.call.call_args.args[2]["metadata"]["resourceVersion"] == "3"
    assert lease.not_ready() is None


@pytest.mark.parametrize(
    ("listing", "methods"),
    [
        ({"metadata": {}, "items": [held(2, NOON + 60)]}, ["GET"]),
        ({"metadata": {}, "items": []}, ["GET", "PATCH"]),
        (ApiError(429, "busy"), ["GET", "PATCH"]),
    ],
    ids=["successor", "none", "unreadable"],
)
async def test_an_enforcer_that_stops_closes_the_node_unless_it_finds_a_successor(listing, methods):
    api, node = answering(listing, {}), NodeState("n", "gpuslice", clock=lambda: NOON)
    node.metadata = NODE
    await Reporter(api, node, Mock(), NodeLease(api, node, 40, asyncio.Event()), keep_condition=True).leave()
    assert [each.args[0] for each in api.call.call_args_list] == methods
