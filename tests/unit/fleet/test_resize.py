"""What `gpuslice resize` writes, and what it refuses to."""

import asyncio

import pytest
from typer.testing import CliRunner

from gpuslice.cli import options
from gpuslice.cli.main import app
from gpuslice.core.request import keys
from gpuslice.fleet.resize import resize
from gpuslice.terminal.errors import Failure
from tests.builders import GI, assigned
from tests.unit.extender.rig import Rig, gi


@pytest.fixture
def rig():
    rig = Rig(a=[16 * GI])
    both = assigned("app", "4Gi", "GPU-a-0") | assigned("side", "1Gi", "GPU-a-0")
    rig.create("two", both | {"gpuslice.dev/resize.app": "5Gi"}, containers=["app", "side"], nodeName="a")
    rig.create("plain", {}, nodeName="a")
    rig.create("waiting", gi(4))
    return rig


@pytest.mark.parametrize(
    ("container", "wanted"), [("app", {"app": 6 * GI}), ("side", {"app": 5 * GI, "side": 6 * GI})]
)
async def test_it_replaces_the_wish_of_one_container_and_leaves_the_others(rig, container, wanted):
    outcome = await resize(rig, "default", "two", container, 6 * GI, seconds=0, on_news=print)
    assert outcome.state == "Requested"
    annotations = rig.pods["two"]["metadata"]["annotations"]
    keyed = {
        "app": keys.RESIZE if container == "app" else "gpuslice.dev/resize.app",
        "side": "gpuslice.dev/resize.side",
    }
    assert {key: text for key, text in annotations.items() if "resize" in key} == {
        keyed[name]: f"{mib // GI}Gi" for name, mib in wanted.items()
    }


@pytest.mark.parametrize(
    ("pod", "container", "error"),
    [
        ("absent", None, "has no pod absent"),
        ("waiting", None, "not on a node yet"),
        ("plain", None, "has no GPU slice"),
        ("two", None, "Give -c with one of: app, side"),
        ("two", "ap", "no slice for a container ap"),
    ],
)
async def test_a_pod_that_cannot_be_resized_is_not_written_to(rig, pod, container, error):
    with pytest.raises(Failure, match=error):
        await resize(rig, "default", pod, container, GI, seconds=0, on_news=print)
    assert {method for method, _ in rig.calls} == {"GET"}


@pytest.mark.parametrize("seconds", [0, 1])
def test_a_resize_that_outlasts_the_time_out_is_explained_once(rig, monkeypatch, seconds):
    rig.run("neighbour", 8, "a-0")
    rig.annotate("two", {"gpuslice.dev/resize.app": "12Gi"})
    asyncio.run(rig.round(1))
    monkeypatch.setattr(options, "with_cluster", lambda _kubeconfig, _context, work: asyncio.run(work(rig)))
    result = CliRunner().invoke(app, ["resize", "two", "12Gi", "-ndefault", "-capp", f"--timeout={seconds}"])
    assert (result.exit_code, result.output.count("is deferred: there is not enough free memory")) == (3, 1)
    assert "gpuslice why -n default two" in result.stdout


@pytest.mark.parametrize("size", ["20", "0.5", "lots", "0Gi", "1e99999999Gi"])
def test_a_size_needs_a_unit_and_a_sensible_number(size):
    result = CliRunner().invoke(app, ["resize", "p", size])
    assert (result.exit_code, "SIZE" in result.stderr) == (2, True)
