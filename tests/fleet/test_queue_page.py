"""The queue, holds, groups and teams in the console, for an admin and for an author."""

import pytest

from gpuslice.core.request import keys
from tests.builders import assigned, capped, sized
from tests.fleet import people
from tests.fleet.browser import ask, click, console, shows, sign_in, texts
from tests.fleet.scene import add_namespace, add_pod
from tests.pods import POLICIES, policy_body

TEAMS = [
    {
        "name": "seeing",
        "namespaces": ["vision", "secret-lab", "newcomers"],
        "guaranteed": "8Gi",
        "max": "40Gi",
    },
    {"name": "secret-team", "namespaces": ["secret"], "guaranteed": "16Gi"},
]
REFUSED = {"type": "PodScheduled", "status": "False", "message": f"{keys.FILTER_REFUSAL}no room"}


def add_waiting(lab, path, annotations, *conditions):
    namespace, name = path.split("/")
    add_pod(lab, path, annotations)
    status = {"status": {"conditions": [REFUSED, *conditions]}}
    lab.api.patch(f"/api/v1/namespaces/{namespace}/pods/{name}/status", status)


@pytest.fixture(scope="module")
def url(control_plane):
    """The author's team is above its guarantee, so another's pod is ahead of hers, and holds her GPU."""
    lab = control_plane
    lab.install_crd()
    lab.api.create(POLICIES, policy_body({"teams": TEAMS}))
    first, second = lab.add_node("one").uuids
    add_pod(lab, "vision/web", assigned("app", "8Gi", first, "sm-sharing") | capped(app=0.4), nodeName="one")
    add_pod(lab, "secret-lab/secret-api", assigned("app", "4Gi", second), nodeName="one")
    add_waiting(lab, "vision/train", sized(app="16Gi"))
    hold = {"type": keys.HELD_CONDITION, "status": "True", "reason": "Aged", "message": f"one: {first}"}
    add_waiting(lab, "secret/secret-job", sized(app="16Gi"), hold)
    for path, name in (("vision/rank-0", "pair"), ("secret/secret-rank", "secret-pair")):
        add_waiting(lab, path, sized(app="16Gi") | {keys.GROUP: name, keys.GROUP_SIZE: "2"})
    with console(lab, people.viewer(lab)) as url:
        yield url


@pytest.fixture(scope="module")
def page(browser):
    yield browser
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []


def author_in(lab, namespace):
    add_namespace(lab, namespace)
    people.allow(lab, namespace, "list", "pods", namespace)
    return people.token_of(lab, namespace)


def test_an_admin_sees_the_order_of_the_queue_and_finds_the_held_gpu(control_plane, page, url):
    people.allow(control_plane, "ada", "list", "pods nodes")
    sign_in(page, url, people.token_of(control_plane, "ada"))
    assert texts(page, "#waiting .title b")[:2] == ["secret/secret-job", "vision/train"]
    assert texts(page, "#waiting .hold") == ["Room is held on one, until the pods there end"]
    assert texts(page, "#teams .title b, #groups .title b") == [
        *("seeing", "secret-team"),
        *("secret/secret-pair", "vision/pair"),
    ]
    click(page, '.chip[value="held"]')
    shows(page, ".gpu:not(.faded) :is(.slice > span, .hold)", ["web", "Held for secret/secret-job"])


def test_an_author_sees_her_place_and_her_teams_share_but_not_who_is_ahead(control_plane, page, url):
    token = author_in(control_plane, "vision")
    sign_in(page, url, token)
    shows(page, "#waiting .place", ["2nd in line"])
    assert texts(page, "#teams :is(b, .size, .bounds)") == [
        "seeing",
        "20Gi",  # an sm-sharing slice closes its GPU to other teams
        "8Gi guaranteed · 12Gi borrowed · at most 40Gi",
    ]
    assert texts(page, "#groups small")[-1] == "0 of 2 pods placed · waits for more of its pods"
    assert "compute ceiling 40%" in texts(page, "#slices td small")[0]
    assert "secret" not in ask(url, "GET updates", token)[1]


def test_an_author_with_no_pods_yet_sees_her_teams_share(control_plane, page, url):
    sign_in(page, url, author_in(control_plane, "newcomers"))
    shows(page, "#teams b, #waiting li, #slices td", ["seeing"])
