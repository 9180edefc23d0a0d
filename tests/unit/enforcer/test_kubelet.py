"""What the ids of each device plugin mean, and what happens while the kubelet is silent."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import grpc
import pytest

from gpuslice.core.state.inventory import KubeletState
from gpuslice_enforcer.controllers.survey import Surveyor
from gpuslice_enforcer.host.kubelet import Grant, Offers, interpret
from gpuslice_enforcer.host.nvml import Device
from gpuslice_enforcer.proto.podresources_pb2 import AllocatableResponse, Devices, ListResponse
from gpuslice_enforcer.state.node import NodeState, Survey

UUID, GONE = (f"GPU-{digit * 8}-0000-0000-0000-000000000000" for digit in "ab")
GPUS = [Device(UUID, 0, file="nvidia2")]


def offers(resource, name, user=None):
    devices = [Devices(resource_name=resource, ids=[name])]
    listing = ListResponse()
    if user:
        listing.pods.add(namespace="gpuslice", name=user).containers.add(devices=devices)
    return interpret(AllocatableResponse(devices=devices), listing, "gpuslice", None, Offers(), GPUS)


@pytest.mark.parametrize("name", [UUID, "nvidia2"])
def test_a_gpu_is_known_by_its_uuid_or_its_device_file(name):
    assert offers("nvidia.com/gpu", name) == Offers({UUID: KubeletState.FREE})
    assert offers("nvidia.com/gpu", name, "job") == Offers(
        {UUID: KubeletState.TAKEN}, grants=(Grant("gpuslice", "job", "", UUID),)
    )
    assert offers("nvidia.com/gpu", name, "gpuslice-holder-1").holder_names == {UUID: "gpuslice-holder-1"}


@pytest.mark.parametrize("name", [f"{UUID}::1", "nvidia2/vgpu1"])
def test_to_hold_a_replica_is_not_to_hold_the_gpu(name):
    assert offers("nvidia.com/gpu", name, "gpuslice-holder-1") == Offers(
        {UUID: KubeletState.TAKEN}, {}, {UUID}
    )


@pytest.mark.parametrize(
    ("resource", "name"),
    [
        ("nvidia.com/gpu", f"{UUID}-3"),
        ("volcano.sh/vgpu-number", f"{UUID}-3"),
        ("nvidia.com/gpu.shared", "0"),
    ],
)
def test_nothing_is_shared_while_an_id_could_be_any_gpu(resource, name):
    node = NodeState("n", "gpuslice")
    node.survey = Survey(offers=offers(resource, name))
    assert f"advertises {name}, which could be any GPU" in node.not_shared(UUID)


@pytest.mark.parametrize(
    ("resource", "name"),
    [("nvidia.com/hostdev", "0000:03:00.1"), ("nvidia.com/gpu", GONE), ("nvidia.com/gpu", "nvidia0")],
)
def test_a_network_card_or_a_gpu_that_has_gone_closes_nothing(resource, name):
    found = offers(resource, name, "job")
    assert (found.unmatched_id, UUID in found.standings) == (None, False)


def test_a_container_is_granted_its_part_of_a_replicated_gpu():
    replicas = [f"{UUID}::{number}" for number in range(4)]
    advertised = AllocatableResponse(devices=[Devices(resource_name="nvidia.com/gpu", ids=replicas)])
    listing = ListResponse()
    for namespace, ids in (("ml", replicas[:2]), ("kai", replicas[2:3])):
        devices = [Devices(resource_name="nvidia.com/gpu", ids=ids)]
        listing.pods.add(namespace=namespace, name="p").containers.add(name="app", devices=devices)
    found = interpret(advertised, listing, "gpuslice", "kai", Offers(), GPUS)
    assert found.grants == (Grant("ml", "p", "app", UUID, 0.5),)


def test_a_silent_kubelet_changes_nothing_and_is_logged_once_for_each_outage(tmp_path, monkeypatch, caplog):
    def answer(_request, context):
        return b"" if is_up else context.abort(grpc.StatusCode.UNAVAILABLE, "it is restarting")

    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    methods = dict.fromkeys(("GetAllocatableResources", "List"), grpc.unary_unary_rpc_method_handler(answer))
    service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    server.add_insecure_port("unix:kubelet.sock")
    server.start()
    node, driver = NodeState("n", "gpuslice", inventory_only=True), Mock(survey=lambda: ("615", []))
    surveyor = Surveyor(node, driver, Mock(), Mock(), Path("kubelet.sock"), ())
    last = Survey(offers=offers("nvidia.com/gpu", UUID))
    caplog.set_level("INFO", "gpuslice_enforcer")
    try:
        for is_up in False, False, True, True, False:
            assert surveyor.take(last).offers == (Offers() if is_up else last.offers)
    finally:
        server.stop(None).wait()
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO", "WARNING"]
    assert "at kubelet.sock: it is restarting" in caplog.messages[0]
