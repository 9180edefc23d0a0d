"""The node's Lease goes by the API server's clock."""

import asyncio
from unittest.mock import AsyncMock, Mock

from gpuslice.kube.clock import seconds_of, stamp
from gpuslice.kube.records import Lease, Metadata
from gpuslice.kube.records.cluster import LeaseSpec
from gpuslice_enforcer.controllers.lease import NodeLease
from gpuslice_enforcer.state.node import NodeState

NOON = 1_800_000_000


async def test_an_enforcer_that_starts_with_a_slow_clock_takes_over_at_once_and_renews_with_the_true_time():
    api, node = Mock(patch=AsyncMock()), NodeState("n", "gpuslice", clock=lambda: NOON - 600)
    lease = NodeLease(api, node, 40, asyncio.Event())
    assert (lease.held_by_another, lease.superseded) == (False, False)

    node.clock = lambda: NOON  # the reply that lists the Lease sets it
    older = LeaseSpec(f"gpuslice-enforcer@{(NOON - 60) * 10**9}", 40, stamp(NOON - 1))
    lease.watch.put(Lease(Metadata(resource_version="7"), older))
    assert (lease.held_by_another, lease.superseded) == (True, False)

    await lease.keep(Metadata("n"))
    assert seconds_of(api.patch.call_args.args[1]["spec"]["renewTime"]) == NOON
