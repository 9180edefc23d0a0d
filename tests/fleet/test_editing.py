"""Changing the cluster from the page, in Chromium, on a real API server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from selenium.webdriver import Keys

from gpuslice.core.request import keys
from gpuslice.lab.waiting import wait_for
from tests.builders import assigned
from tests.fleet.browser import ask, click, fill, says, shows, texts, ui, value_of
from tests.fleet.scene import add_pod
from tests.pods import POLICIES, policy_body

POLICY = f"{POLICIES}/default"
SPEC = {
    "pools": [{"name": "bench", "nodeSelector": {"pool": "bench"}}],
    "classes": [{"name": "notebook", "size": "4Gi"}],
}


@pytest.fixture(scope="module")
def node(control_plane):
    control_plane.install_crd()
    node = control_plane.add_node("one", labels={"pool": "bench"})
    annotations = assigned("app", "4Gi", node.uuids[0]) | {keys.CLASS: "notebook"}
    add_pod(control_plane, "team/web", annotations, nodeName="one")
    return node


@pytest.fixture(scope="module")
def url(control_plane, node):
    with ui(control_plane.kubeconfig, "--allow-edits") as url:
        yield url


@pytest.fixture
def api(control_plane, node):
    control_plane.api.create(POLICIES, policy_body(SPEC))
    yield control_plane.api
    control_plane.api.delete(POLICY)


@pytest.fixture
def page(api, browser, url):
    browser.get(f"{url}#tab=policy&section=classes")
    browser.execute_script("sessionStorage.clear()")
    browser.refresh()
    yield browser
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []


def save(page):
    click(page, "#preview")
    click(page, "#save:enabled")
    says(page, "#review", "Saved.")


def test_a_refused_edit_shows_the_reason_beside_its_field_and_loses_nothing(api, page):
    fill(page, "classes.0.size", "8Gi")
    click(page, '#policy nav [value="pools"]')
    fill(page, "pools.0.clientsPerGpu", "500")
    click(page, '#policy nav [value="classes"]')
    click(page, "#preview")
    says(page, '[name="pools.0.clientsPerGpu"] + .error', "should be less than or equal to")
    assert page.switch_to.active_element.get_attribute("name") == "pools.0.clientsPerGpu"
    page.refresh()
    assert value_of(page, "pools.0.clientsPerGpu") == "500"
    assert "clientsPerGpu" not in api.get(POLICY)["spec"]["pools"][0]

    fill(page, "pools.0.clientsPerGpu", "4")
    fill(page, "pools.0.clientsByModel", '{"A100": 7, L4=2}')
    save(page)
    [pool], [service_class] = (api.get(POLICY)["spec"][part] for part in ("pools", "classes"))
    assert (pool["clientsPerGpu"], pool["clientsByModel"], service_class["size"]) == (
        4,
        {"A100": 7, "L4": 2},
        "8Gi",
    )


def test_the_preview_tells_what_would_change_before_anything_is_saved(api, page):
    click(page, ".remove")
    click(page, '#policy nav [value="quotas"]')
    click(page, ".add")
    fill(page, "quotas.0.namespace", "taem")
    fill(page, "quotas.0.gpuMemory", "1Gi" + Keys.ENTER)
    shows(page, "#effects li :is(b, small)", ["1 pod would be refused when next created", "pod/web in team"])
    assert texts(page, "#effects .note") == [
        "The class notebook would vanish, and is in use by 1 pod.",
        "The namespace taem does not exist. It is named by quotas.",
    ]
    assert api.get(POLICY)["metadata"]["generation"] == 1


def test_a_team_is_added_and_a_rule_across_its_fields_is_shown_on_that_team(api, page):
    click(page, '#policy nav [value="teams"]')
    click(page, ".add")
    for field, text in {
        "name": "ml",
        "namespaces": "team, default",
        "guaranteed": "8Gi",
        "max": "2Gi",
    }.items():
        fill(page, f"teams.0.{field}", text)
    click(page, "#preview")
    says(page, ".item.refused .error", "guaranteed is above max")
    fill(page, "teams.0.max", "16Gi")
    save(page)
    team = {"name": "ml", "namespaces": ["team", "default"], "guaranteed": "8Gi", "max": "16Gi"}
    assert api.get(POLICY)["spec"]["teams"] == [team]


def test_a_concurrent_edit_is_never_overwritten(api, page):
    fill(page, "classes.0.size", "8Gi")
    click(page, "#preview")
    theirs = [{"name": "notebook", "size": "6Gi"}, {"name": "batch", "size": "2Gi"}]
    shows(page, "#save:enabled", ["Save"])
    api.patch(POLICY, {"spec": {"classes": theirs}})
    click(page, "#save")
    says(page, '[name="classes.0.size"] + .error', "Someone else has just made this: 6Gi")
    assert [each["size"] for each in api.get(POLICY)["spec"]["classes"]] == ["6Gi", "2Gi"]
    save(page)
    assert [each["size"] for each in api.get(POLICY)["spec"]["classes"]] == ["8Gi", "2Gi"]


def test_two_people_each_add_a_dated_rate_and_a_repriced_past_is_warned_of(api, page):
    api.patch(POLICY, {"spec": {"hourlyRates": {"default": 1}}})
    click(page, '#policy nav [value="hourlyRates"]')
    wait_for(lambda: value_of(page, "hourlyRates.default") == "1", "the rate")
    click(page, ".add")
    fill(page, "hourlyRates.changes.0.from", "2020-01-01")
    fill(page, "hourlyRates.changes.0.default", "2")
    theirs = {"from": "2999-01-01", "default": 3}
    api.patch(POLICY, {"spec": {"hourlyRates": {"changes": [theirs]}}})
    click(page, "#preview")
    says(page, "#theirs", "2999-01-01")
    click(page, "#preview")
    says(page, "#effects .note", "would get another price")
    click(page, "#save:enabled")
    says(page, "#review", "Saved.")
    assert api.get(POLICY)["spec"]["hourlyRates"]["changes"] == [theirs, {"from": "2020-01-01", "default": 2}]


def test_what_is_typed_while_a_save_is_on_its_way_is_kept(api, page):
    fill(page, "classes.0.size", "8Gi" + Keys.ENTER)
    shows(page, "#save:enabled", ["Save"])
    page.execute_script("""
        document.querySelector("#save").click();
        const field = document.querySelector('[name="classes.0.size"]');
        field.value = "9Gi";
        field.dispatchEvent(new Event("input"));
    """)
    shows(page, "#review :is(del, ins)", ["8Gi", "9Gi"])


def test_discarding_an_old_draft_shows_the_policy_as_it_is_now(api, page):
    fill(page, "classes.0.size", "8Gi")
    api.patch(POLICY, {"spec": {"classes": [{"name": "batch"}]}})
    page.refresh()
    click(page, "#discard")
    shows(page, ".item h3", ["batch"])


def test_a_policy_that_helm_owns_is_given_as_values_to_commit(api, page):
    marks = {
        "labels": {"app.kubernetes.io/name": "gpuslice"},
        "annotations": {"meta.helm.sh/release-name": "a"},
    }
    api.patch(POLICY, {"metadata": marks})
    page.refresh()
    says(page, "#review .note", "Helm owns this policy")
    fill(page, "classes.0.size", "8Gi" + Keys.ENTER)
    values = yaml.safe_load(says(page, "#to-commit pre", "8Gi"))
    assert values["policy"].keys() == SPEC.keys()
    assert texts(page, "#save") == []
    assert api.get(POLICY)["spec"]["classes"][0]["size"] == "4Gi"


def test_a_gpu_is_cordoned_with_a_reason_and_uncordoned(api, node, page, url):
    def reason():
        return api.get(node.path)["metadata"]["annotations"].get(keys.CORDON_PREFIX + node.uuids[0])

    page.get(f"{url}#node=one")
    click(page, ".cordon")
    fill(page, "reason", "a fan rattles" + Keys.ENTER)
    shows(page, "dialog .problem, .cordon", ["Uncordon", "a fan rattles", "Cordon"])
    assert reason() == "a fan rattles"
    click(page, ".cordon")
    wait_for(lambda: reason() is None, "the cordon to be lifted")


def test_of_people_who_cordon_a_gpu_at_once_one_wins_and_the_others_are_told(api, node, url):
    def cordon(reason):
        return ask(url, "POST cordon", body={"node": "one", "gpu": "0", "reason": reason})[0]

    with ThreadPoolExecutor(8) as pool:
        statuses = dict(zip("abcdefgh", pool.map(cordon, "abcdefgh"), strict=True))
    kept = api.get(node.path)["metadata"]["annotations"][keys.CORDON_PREFIX + node.uuids[0]]
    assert cordon(None) == 200
    assert statuses == dict.fromkeys(statuses, 400) | {kept: 200}


def test_a_slice_is_resized_and_its_row_shows_how_far_that_has_got(api, page, url):
    page.get(f"{url}#tab=slices")
    click(page, ".resize")
    fill(page, "size", "8" + Keys.ENTER)
    says(page, "#slices .error", "unit")
    assert value_of(page, "size") == "8"
    fill(page, "size", " 8Gi" + Keys.ENTER)
    shows(page, ".mark", ["resize to 8Gi requested"])
    pod = "/api/v1/namespaces/team/pods/web"
    assert api.get(pod)["metadata"]["annotations"][keys.RESIZE] == "8Gi"
    api.patch(
        pod, {"metadata": {"annotations": {keys.RESIZE: None, keys.IDLE_SINCE: "2020-01-01T00:00:00Z"}}}
    )
    says(page, ".mark", "idle for")


def test_without_its_flag_the_page_writes_nothing(control_plane, api, browser):
    with ui(control_plane.kubeconfig) as url:
        browser.get(f"{url}#tab=policy")
        says(browser, "#review .note", "--allow-edits")
        for route in ("PUT policy", "POST cordon", "POST resize", "POST defrag"):
            assert ask(url, route, body={})[0] == 403
