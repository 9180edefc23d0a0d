"""The extender behind a real kube-scheduler, with no webhook."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuslice.lab.waiting import wait_for
from tests.builders import GI, SM_SHARING, assigned, portion, sized
from tests.pods import PODS, gpus_of, wait_until_refused, wait_until_seen, workload_events

pytestmark = pytest.mark.usefixtures("extender")

NO_ROOM = "not enough free GPU memory"


def republish(node, index, **fields):
    node.inventory["gpus"][index] |= fields
    node.publish(node.inventory)


def test_a_portion_is_bound_with_its_assignment_in_one_write(lab, pods, extender):
    node = lab.add_node("n", [40 * GI])
    wait_until_seen(extender, node)
    bound = pods.place("p", portion(0.25))
    assert bound["metadata"]["annotations"] == {
        **portion(0.25),
        **assigned("app", "10Gi", node.uuids[0]),
        "gpuslice.dev/sharing-mode": "enforced",
    }
    pods.place("q", portion(0.25))

    def writes():
        # The probe of `wait_until_seen` may get an Event, and the audit log does not say whose an Event is.
        return [tuple(each) for each in lab.writes() if each.resource != "events" and each.name != "probe"]

    wait_for(lambda: len(writes()) >= 2, "the audit log")
    assert writes() == [("create", "pods", "binding", "default", name) for name in "pq"]
    assert not workload_events(lab, "involvedObject.name!=probe,reason!=Scheduled")


@pytest.mark.parametrize("at_once", [16, 1])
def test_halves_land_two_to_a_gpu_in_a_burst_or_one_by_one(lab, pods, at_once):
    node = lab.add_node("n", [81559] * 8)
    with ThreadPoolExecutor(at_once) as pool:
        bound = list(pool.map(lambda n: pods.place(f"p{n}", portion(0.5)), range(16)))
    assert Counter(gpus_of(pod)[0] for pod in bound) == dict.fromkeys(node.uuids, 2)


def test_a_full_gpu_refuses_at_filter_with_a_reason_and_an_event(lab, pods):
    lab.add_node("n", [16 * GI])
    pods.place("first", sized(app="12Gi"))
    pods.create("second", sized(app="16Gi"))
    assert "asked for 16Gi on a GPU" in pods.waits("second", NO_ROOM)
    wait_for(
        lambda: any("4Gi of 16Gi free" in text for text in pods.events("second", "NoGpuSlice")), "the Event"
    )
    assert not [write for write in lab.writes() if write[2:] == ("binding", "default", "second")]
    pods.delete("first")
    pods.bound("second")


@pytest.mark.parametrize("status", [{"phase": "Succeeded"}, {"phase": "Failed", "reason": "Evicted"}])
def test_a_finished_pod_frees_its_room_without_being_deleted(lab, pods, status):
    lab.add_node("n", [16 * GI])
    pods.place("first", portion(0.9))
    pods.create("second", portion(0.9))
    pods.waits("second", NO_ROOM)
    lab.api.patch(f"{PODS}/first/status", {"status": status})
    pods.bound("second")


def test_a_terminating_pod_keeps_its_room(lab, pods):
    lab.add_node("n", [16 * GI])
    pods.place("first", portion(0.9))
    pods.delete("first", grace=600)
    pods.create("second", portion(0.9))
    pods.waits("second", NO_ROOM)


def test_a_gpu_keeps_its_mode_until_it_empties(lab, pods):
    lab.add_node("n", [16 * GI])
    pods.place("first", portion(0.1))
    pods.create("second", portion(0.1) | SM_SHARING)
    assert "use the other mode" in pods.waits("second", "not in sm-sharing mode")
    wait_for(
        lambda: any("in time-slicing mode" in text for text in pods.events("second", "NoGpuSlice")),
        "the Event",
    )
    pods.delete("first")
    pods.bound("second")


def test_the_containers_of_a_pod_are_placed_together_or_not_at_all(lab, pods):
    lab.add_node("n", [4 * GI])
    pods.place("first", sized(app="2Gi"))
    pods.create("pair", sized(small="1Gi", large="2Gi"), ["small", "large"])
    pods.waits("pair", NO_ROOM)
    pods.place("fits-beside", sized(app="1Gi"))
    pods.delete("first")
    annotations = pods.bound("pair")["metadata"]["annotations"]
    assert annotations.items() >= sized(small=("1Gi", "1Gi"), large=("2Gi", "2Gi")).items()


def test_only_the_container_that_asked_gets_keys(lab, pods):
    lab.add_node("n")
    bound = pods.place("p", sized(b="1Gi"), "abcde")
    assert {
        key.split(".")[2] for key in bound["metadata"]["annotations"] if key.startswith("nvidia.com/")
    } == {"b"}


def test_three_init_containers_fit_where_one_does(lab, pods):
    node = lab.add_node("n", [16 * GI])
    bound = pods.place("p", sized(a="10Gi", b="10Gi", c="10Gi"), init="abc")
    assert [gpus_of(bound, name) for name in "abc"] == [node.uuids] * 3
    pods.place("rest", sized(app="6Gi"))


def test_two_devices_are_two_gpus(lab, pods):
    node = lab.add_node("n", [16 * GI] * 2)
    pods.place("first", sized(app="15Gi"))
    pods.create("two", sized(app="2Gi") | {"gpu-fraction-num-devices": "2"})
    pods.waits("two", NO_ROOM)
    pods.delete("first")
    assert sorted(gpus_of(pods.bound("two"))) == sorted(node.uuids)


def test_capacity_is_usable_memory(lab, pods):
    lab.add_node("t4", [15360], reserved_mib=450)
    pods.place("first", sized(app="7680Mi"))
    pods.create("second", sized(app="7680Mi"))
    pods.waits("second", NO_ROOM)
    pods.place("third", sized(app="7230Mi"))


def test_a_size_goes_to_a_gpu_that_is_large_enough(lab, pods):
    node = lab.add_node("n", [16 * GI, 80 * GI])
    assert gpus_of(pods.place("p", sized(app="24Gi"))) == node.uuids[1:]
    assert gpus_of(pods.place("whole", {"gpuslice.dev/whole-gpus": "1"})) == node.uuids[:1]


def test_an_unhealthy_gpu_is_withdrawn_whole_and_returns_unaided(lab, pods):
    node = lab.add_node("n", [16 * GI] * 2)
    [tenanted] = gpus_of(pods.place("tenant", portion(0.05)))
    assert gpus_of(pods.place("neighbour", portion(0.05))) == [tenanted]
    republish(node, node.uuids.index(tenanted), healthy=False)
    pods.create("probe", sized(app="16Gi") | {"gpu-fraction-num-devices": "2"})
    pods.waits("probe", "too few healthy GPUs")
    assert gpus_of(pods.place("good", portion(0.8))) != [tenanted]
    pods.create("later", portion(0.8))
    pods.waits("later", NO_ROOM)
    republish(node, node.uuids.index(tenanted), healthy=True)
    assert gpus_of(pods.bound("later")) == [tenanted]


def test_a_replaced_gpu_is_usable_and_its_pods_are_reported(lab, pods):
    node = lab.add_node("n", [16 * GI])
    [old] = gpus_of(pods.place("stranded", portion(0.9)))
    republish(node, 0, uuid="GPU-new")
    assert gpus_of(pods.place("next", portion(0.9))) == ["GPU-new"]
    assert old in pods.event("stranded", "GpuMissing")


def test_a_pod_is_woken_when_its_node_reports_again(lab, pods):
    """kube-scheduler does not watch Leases, so by itself it would wait five minutes."""
    node = lab.add_node("n")
    node.stop_reporting()
    pods.create("stale", sized(app="1Pi"))
    pods.waits("stale", "inventory is stale")
    pods.create("p", portion(0.5))
    pods.waits("p", "inventory is stale")
    pods.event("p", "NoGpuSlice")
    node.resume_reporting()
    assert "gpuslice.dev/woken-at" in pods.bound("p")["metadata"]["annotations"]
    assert "gpuslice.dev/woken-at" not in pods.get("stale")["metadata"]["annotations"]


def test_a_pod_is_placed_when_the_only_node_comes_back(lab, pods):
    lab.add_node("cpu-only", [])
    node = lab.add_node("n", [16 * GI])
    pods.place("web-0", portion(0.9))
    node.remove()
    pods.delete("web-0")
    pods.create("web-0", portion(0.9))
    pods.waits("web-0", "reports no GPUs")
    lab.add_node("n", [16 * GI])
    pods.bound("web-0")


def test_each_node_gives_its_own_reason(lab, pods):
    lab.add_node("bare", [])
    lab.add_node("small", [8 * GI])
    lab.add_node("old", [80 * GI], can_enforce=False)
    republish(lab.add_node("no-plugin", [80 * GI], dedicated=False), 0, kubelet="absent")
    lab.add_node("garbled").publish("{not json")
    republish(lab.add_node("unsized", [80 * GI]), 0, totalMiB=0, usableMiB=0)
    pods.create("p", sized(app="10Gi"))
    for reason in (
        "reports no GPUs",
        "more than the node's GPUs hold",
        "driver r615 or later",
        "sharingMode: advisory",
        "gpuslice.dev/dedicated=true",
        "inventory cannot be read",
        "reports no memory size",
    ):
        pods.waits("p", reason)


def test_a_bad_request_is_the_pending_reason_until_it_is_corrected(lab, pods):
    lab.add_node("n")
    pods.create("p", portion(1.5))
    pods.waits("p", 'gpu-fraction: "1.5" must be a number above 0 and below 1. Write "0.25"')
    lab.api.patch(f"{PODS}/p", {"metadata": {"annotations": portion(0.5)}})
    pods.bound("p")


@pytest.mark.unchecked
def test_a_pod_that_skipped_the_scheduler_is_never_uncounted(lab, pods, extender):
    lab.add_node("n", [16 * GI])
    pods.create("sneak", portion(0.1), nodeName="n")
    wait_until_refused(extender, portion(0.99), "n", "unreadable assignment")
    pods.create("p", portion(0.1))
    pods.waits("p", "unreadable assignment")
    pods.delete("sneak")
    pods.bound("p")


def test_a_plain_pod_passes_untouched(lab, pods):
    lab.add_node("n", [])
    assert pods.place("plain", {"team": "a"})["metadata"]["annotations"] == {"team": "a"}


def test_a_pods_preference_outvotes_tight_packing(lab, pods, extender):
    wait_until_seen(
        extender, lab.add_node("tight", [16 * GI]), lab.add_node("liked", [16 * GI], labels={"liked": "y"})
    )
    pods.place("first", portion(0.5), nodeSelector={"kubernetes.io/hostname": "tight"})

    def preferring(label):
        term = {"weight": 1, "preference": {"matchExpressions": [{"key": label, "operator": "Exists"}]}}
        return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}

    assert pods.place("picky", portion(0.2), affinity=preferring("liked"))["spec"]["nodeName"] == "liked"
    # It fills the gap exactly, which is best whatever mix the extender has learnt from other tests.
    assert (
        pods.place("indifferent", portion(0.5), affinity=preferring("other"))["spec"]["nodeName"] == "tight"
    )


def test_a_discouraging_taint_outvotes_tight_packing(lab, pods, extender):
    taint = {"key": "spot", "effect": "PreferNoSchedule"}
    wait_until_seen(
        extender, lab.add_node("tight", [8 * GI], taints=[taint]), lab.add_node("roomy", [80 * GI])
    )
    assert pods.place("p", sized(app="8Gi"))["spec"]["nodeName"] == "roomy"


@pytest.mark.unchecked
def test_a_running_pod_that_is_given_a_request_is_told_what_it_blocks(lab, pods, extender):
    wait_until_seen(extender, lab.add_node("n"))
    pods.place("plain")
    lab.kubectl("annotate", "pod", "plain", "gpu-fraction=0.1")
    assert "GPUs of n count as full" in pods.event("plain", "UnreadableAssignment")
    pods.create("blocked", portion(0.5))
    pods.waits("blocked", "UnreadableAssignment")
    lab.kubectl("annotate", "pod", "plain", "gpu-fraction-")
    pods.bound("blocked")
