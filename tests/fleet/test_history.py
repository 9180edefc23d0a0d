"""Past use in the console, from a real Prometheus, for people with different rights."""

import json
import time
from itertools import chain

import pytest

from gpuslice.lab.prometheus import Series
from tests.fleet import people
from tests.fleet.browser import ask, chromium, click, console, find, says, shows, sign_in, texts
from tests.fleet.scene import add_namespace
from tests.monitoring.conftest import prometheus_with
from tests.monitoring.history import HOUR, RATES, START, during, slice_of
from tests.pods import POLICIES, policy_body


def until_now(hours, *slices):
    """Moves made-up history of this length so that it ends in an hour, when the tests are long over."""
    later = int(time.time()) - (hours - 1) * HOUR - START
    every = [Series("gpuslice_enforcer_ready", {"node": "n"}, during(0, hours, 1)), *chain(*slices)]
    return [each._replace(samples=[(at + later, value) for at, value in each.samples]) for each in every]


@pytest.fixture(scope="module")
def url(control_plane):
    """Neither namespace has a pod any longer."""
    control_plane.install_crd()
    control_plane.api.create(POLICIES, policy_body(RATES))
    history = until_now(
        30,
        slice_of("vision/Deployment/chat", "chat-0", (0, 30), 40, 10),
        slice_of("speech/Deployment/secret", "secret-0", (0, 30), 80, 70, gpu="GPU-2", renamed=True),
    )
    with (
        prometheus_with(history) as prometheus,
        console(control_plane, people.viewer(control_plane), f"--prometheus={prometheus.url}") as url,
    ):
        yield url


def test_an_admin_sees_use_waste_and_cost_with_advice_beside_them(control_plane, url):
    token = people.token_of(control_plane, "ada")
    people.allow(control_plane, "ada", "get list", "pods nodes sharingpolicies")
    with chromium() as page:
        sign_in(page, url, token)
        click(page, '#top [value="history"]')
        says(page, "#advice li", "vision/chat")
        assert texts(page, "#advice .shrink") == ["It has 40Gi, and peaked at 10Gi. Ask for 12Gi."]
        click(page, '#history [value="6h"]')
        shows(page, '#history[aria-busy="false"] #use .legend b', ["1.5", "1", "1"])
        assert texts(page, "#cost .legend b") == ["3", "1"]
        held, used, _ = (each.rect["height"] for each in page.find_elements("css selector", "#use .area"))
        assert (held, used) == pytest.approx(
            [find(page, "#use svg").rect["height"] * n for n in (0.75, 0.5)], abs=2
        )
        assert [each for each in page.get_log("browser") if each["source"] != "network"] == []


def test_an_author_gets_only_her_own_past_and_no_rates(control_plane, url):
    token = people.token_of(control_plane, "ann")
    add_namespace(control_plane, "vision")
    people.allow(control_plane, "ann", "list", "pods", "vision")
    _, text = ask(url, "GET history?period=24h", token)
    total = json.loads(text)["total"]
    assert (total["heldGpuHours"], total["cost"]) == (pytest.approx(12, rel=0.02), None)
    _, theirs = ask(url, "GET history?period=24h&namespace=speech", token)
    assert json.loads(theirs)["total"]["pods"] == 0
    assert not any(word in text + theirs for word in ("speech", "secret"))
    assert ask(url, "GET history?period=1y", token)[0] == 400
    assert ask(url, "GET history")[0] == 401


def test_only_an_admin_is_told_why_prometheus_cannot_be_read(control_plane, url):
    admin, author = (people.token_of(control_plane, name) for name in ("abe", "amy"))
    people.allow(control_plane, "abe", "list", "pods nodes")
    address = f"127.0.0.1:{control_plane.workspace.free_port()}"
    kubeconfig = control_plane.kubeconfig_of("viewer", "default")
    with console(control_plane, kubeconfig, f"--prometheus=http://{address}") as blind:
        assert address in ask(blind, "GET history", admin)[1]
        _, text = ask(blind, "GET history", author)
        assert "cannot be read from Prometheus" in text
        assert address not in text
