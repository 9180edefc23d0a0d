"""Two enforcers on one node, as in a surge upgrade, and what an enforcer says when it cannot work."""

import json
import signal
from datetime import datetime

import pytest

from gpuslice.lab.waiting import wait_for
from tests.builders import GI, container, sized
from tests.node.conftest import LEASE, QUICK, Mentions, inventory_of, sliced_node, wait_for_inventory
from tests.pods import call, workload_events

node = sliced_node(gpus=[16 * GI])

WORK = [
    container("app", "gpu list; exec gpu alloc --hold 512"),
    container("side", "gpu list; exec sleep 9999"),
]
# Its inventory differs from the old enforcer's, as that of another version would.
DIFFERENT = [*QUICK, "--holder-namespace=other"]
NO_DRIVER = 9


def holder(lab):
    return lab.api.get(LEASE)["spec"]["holderIdentity"]


def leases_since(lab, version):
    """Every state that the Lease has been in."""
    collection, _, name = LEASE.rpartition("/")
    query = f"watch=true&timeoutSeconds=1&resourceVersion={version}&fieldSelector=metadata.name={name}"
    events = lab.kubectl("get", "--raw", f"{collection}?{query}").stdout.splitlines()
    return [json.loads(event)["object"]["spec"] for event in events]


def run_and_check(pods, name):
    pods.create(name, sized(app="1Gi"), WORK, restartPolicy="Never")
    assert pods.output(name, until="allocated")[0].endswith(" 1024")
    assert pods.output(name, "side", until="GPU") == ["no GPU"]


def test_a_surge_upgrade_disturbs_nothing_and_refuses_nothing(lab, node, pods):
    run_and_check(pods, "before")
    work, version = node.driver.allocations(), lab.api.get(LEASE)["metadata"]["resourceVersion"]
    old_holder = holder(lab)
    lab.plane.forget_writes()

    new = node.start_enforcer(DIFFERENT, wait=False)
    run_and_check(pods, "as-the-new-starts")
    new.wait_until_ready()
    assert holder(lab) != old_holder
    run_and_check(pods, "with-both")
    pods.create("as-the-old-stops", sized(app="1Gi"), WORK, restartPolicy="Never")
    node.enforcer.stop()
    assert pods.output("as-the-old-stops", until="allocated")[0].endswith(" 1024")
    run_and_check(pods, "after")

    assert set(work) < set(node.driver.allocations())
    assert workload_events(lab, "type=Warning") == []
    renewals = [datetime.fromisoformat(lease["renewTime"]) for lease in leases_since(lab, version)]
    assert min(renewals).year > 1970
    # One write is usual. The old enforcer may answer it once, if it has not yet seen the Lease move.
    assert 1 <= len([write for write in lab.writes("gpuslice-enforcer") if write[1] == "nodes"]) <= 3
    wait_for_inventory(node, holderNamespace="other")
    new.stop()


def test_a_new_enforcer_that_cannot_reach_the_driver_leaves_the_node_to_the_old(lab, node, pods):
    old_holder = holder(lab)
    new = node.start_enforcer(DIFFERENT, wait=False, driver=False)
    wait_for(lambda: "connected to containerd" in new.log.read_text(), "it to connect")
    run_and_check(pods, "p")
    status, reason = call(f"{new.url}/readyz")
    assert (status, reason.partition(":")[0]) == (503, "the NVIDIA driver does not answer")
    new.stop()
    assert holder(lab) == old_holder
    assert not {"problem", "holderNamespace"} & inventory_of(node).keys()


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL], ids=["stops", "dies"])
def test_the_old_enforcer_takes_over_again_from_a_new_one_that_goes(lab, node, pods, end):
    old_holder = holder(lab)
    new = node.start_enforcer([*DIFFERENT, "--lease-seconds=4"])
    # The old enforcer may write its own inventory once more, before it sees the Lease move.
    wait_for_inventory(node, holderNamespace="other")
    wait_for(lambda: holder(lab) != old_holder, "the Lease to move")
    new.send_signal(end)
    wait_for(lambda: not new.running, "the new enforcer to end")
    wait_for(lambda: holder(lab) == old_holder, "the Lease to come back")
    wait_for_inventory(node, holderNamespace=None)


def test_an_old_enforcer_whose_watch_lags_keeps_its_lease_only_until_a_new_one_comes(lab, node, pods):
    node.enforcer.stop()
    proxy = lab.start_proxy("gpuslice-enforcer")
    node.start_enforcer([*QUICK, "--lease-seconds=4"], kubeconfig=proxy.kubeconfig)
    proxy.pause_watches("/leases")
    seen = len(proxy.requests)
    with proxy.answer("GET", "/leases(?!.*watch=true)", 429) as listings:
        wait_for(lambda: proxy.requests[seen:].count(("PATCH", LEASE)) >= 3, "renewals without the watch")
    assert listings.requests == []

    lab.api.delete(LEASE)
    wait_for(lambda: lab.api.find(LEASE), "the Lease to be made again")

    node.start_enforcer([*QUICK, "--lease-seconds=8"])
    taken, seen = lab.api.get(LEASE), len(proxy.requests)
    wait_for(lambda: ("PATCH", LEASE) in proxy.requests[seen:], "the old enforcer to try a renewal")
    later = leases_since(lab, taken["metadata"]["resourceVersion"])
    assert {lease["holderIdentity"] for lease in later} <= {taken["spec"]["holderIdentity"]}
    assert taken["spec"]["leaseDurationSeconds"] == 8


def test_a_node_without_nri_says_so(lab, node, pods):
    node.enforcer.stop()
    node.start_enforcer(["--nri-socket=/run/absent.sock"], wait=False)
    # One that starts slowly tells of another problem first.
    wait_for_inventory(node, nri=False, runtime=None, canEnforce=True, problem=Mentions("no NRI connection"))
    assert lab.api.get(LEASE)["spec"]["renewTime"].startswith("1970")


def test_a_node_that_loses_its_driver_says_so_until_it_is_back(lab, node, pods):
    node.driver.fail("version", NO_DRIVER)
    wait_for_inventory(node, gpus=[], canEnforce=False, nri=True, problem=Mentions("Driver Not Loaded"))
    assert lab.api.get(LEASE)["spec"]["renewTime"].startswith("1970")
    node.driver.fail("version", None)
    wait_for_inventory(node, problem=None, canEnforce=True)
    run_and_check(pods, "p")
