"""`gpuslice ui` in Chromium, on a real API server."""

import http.client
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from selenium.webdriver import ActionChains, Keys

from benchmarks.cluster import GPU_MIB
from benchmarks.residents import add_residents
from gpuslice.core.request import keys
from gpuslice.terminal.words import roughly
from tests.builders import assigned, sized
from tests.fleet import people
from tests.fleet.browser import (
    OTHER_SITE,
    click,
    find,
    prefer,
    press,
    resize,
    says,
    shows,
    texts,
    ui,
)
from tests.fleet.network import pod_network
from tests.fleet.scene import add_namespace, add_pod
from tests.pods import POLICIES, policy_body

MARKUP = '<img src=x onerror="document.title=1"><b id=injected>"\'&amp;</b>'
BINDING = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/gpuslice-viewer"


def focus(browser):
    return browser.switch_to.active_element.get_attribute("data-node")


@pytest.fixture(scope="module")
def nodes(control_plane):
    """Four GPUs, with markup in every text that is not a Kubernetes name."""
    lab = control_plane
    lab.install_crd()
    lab.api.create(POLICIES, policy_body({"quotas": [{"namespace": "team", "gpuMemory": "16Gi"}]}))
    one, two = lab.add_node("one"), lab.add_node("two", model=MARKUP)
    lab.api.patch(two.path, {"metadata": {"annotations": {keys.CORDON_PREFIX + two.uuids[1]: MARKUP}}})
    add_pod(lab, "team/web", assigned("app", "4Gi", one.uuids[0]), nodeName="one")
    add_pod(lab, "default/odd", {**assigned("app", "8Gi", two.uuids[0]), keys.CLASS: MARKUP}, nodeName="two")
    add_pod(lab, "team/late", sized(app="20Gi"))
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": MARKUP}
    lab.api.patch("/api/v1/namespaces/team/pods/late/status", {"status": {"conditions": [condition]}})
    return one, two


@pytest.fixture(scope="module")
def url(control_plane, nodes):
    with ui(people.viewer(control_plane)) as url:
        yield url


@pytest.fixture
def page(browser, url):
    browser.get("about:blank")
    browser.get_log("browser")
    resize(browser, 1440, 900)
    browser.get(url)
    shows(browser, "#line", ["Live"])
    yield browser
    assert browser.get_log("browser") == []


def test_four_gpus_are_drawn_to_scale_and_follow_the_cluster(control_plane, nodes, page):
    assert texts(page, ".figure b") == ["19%", "36Gi", "4", "2", "1"]
    assert texts(page, ".quota small") == ["25% of its 16Gi quota"]
    web = page.find_element("css selector", ".slice")
    assert web.size["width"] / web.find_element("xpath", "..").size["width"] == pytest.approx(0.25, abs=0.01)

    add_pod(control_plane, "team/new", assigned("app", "2Gi", nodes[0].uuids[1]), nodeName="one")
    third = control_plane.add_node("three")
    try:
        shows(page, ".node .title b, .slice > span", ["one", "web", "new", "three", "two", "odd"])
    finally:
        third.remove()
        control_plane.api.delete("/api/v1/namespaces/team/pods/new", grace=0)
    shows(page, ".node .title b, .slice > span", ["one", "web", "two", "odd"])


def test_markup_in_users_text_stays_text(page, url):
    page.get(f"{url}#node=two&q={MARKUP}".replace("&amp;", "%26amp;"))
    shows(page, "dialog .problem", [MARKUP])
    page.execute_script("document.querySelector('#clear').click()")
    for selector in (".title small", ".label", ".reason", "#classes b", "option", "dialog td small"):
        assert any(MARKUP in text for text in texts(page, selector)), selector
    assert texts(page, "#injected, img[src=x]") == []
    assert page.title == "1 waiting · lab · gpuslice"


def test_the_keyboard_alone_filters_and_opens_a_node_with_its_use(control_plane, nodes, page):
    labels = f'{{namespace="team",pod="web",container="app",gpu="{nodes[0].uuids[0]}"}}'
    metrics = f"gpuslice_slice_memory_used_bytes{labels} {2**30}\ngpuslice_slice_compute_ratio{labels} 0\n"
    press(page, "/", "ODD")
    assert texts(page, "#shown, .node .title b") == ["1 of 4 GPUs on 1 node", "two"]
    press(page, *[Keys.BACKSPACE] * 3, Keys.ENTER, Keys.ARROW_DOWN)
    assert focus(page) == "two"
    with pod_network(control_plane) as network:
        network.add_enforcer("one", lambda: metrics)
        press(page, Keys.HOME, Keys.ENTER)
        shows(page, "dialog td", ["webteam", "4Gi", "4Gi", "1Gi", "unknown", "0%"])
        press(page, Keys.ESCAPE)
    shows(page, "dialog[open]", [])
    assert focus(page) == "one"


def test_a_filter_survives_a_reload_and_the_page_fits_a_phone_in_either_theme(page):
    page.find_element("css selector", '.group[value="team"]').click()
    page.refresh()
    shows(page, ".slice > span", ["web"])
    page.find_element("id", "clear").click()
    resize(page, 360, 740)
    assert page.execute_script("return document.documentElement.scrollWidth") <= 360
    backgrounds = []
    for scheme in ("light", "dark"):
        prefer(page, scheme)
        backgrounds.append(page.find_element("tag name", "body").value_of_css_property("background-color"))
    page.find_element("id", "theme").click()
    assert (
        backgrounds[1]
        != backgrounds[0]
        == page.find_element("tag name", "body").value_of_css_property("background-color")
    )


def test_another_site_cannot_read_it(browser, url):
    port = urlsplit(url).port

    def status(path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request(method, path, headers={name.replace("_", "-"): v for name, v in headers.items()})
        with connection.getresponse() as reply:
            assert "default-src 'none'" in reply.getheader("Content-Security-Policy")
            connection.close()
            return reply.status

    assert status("/updates") == status("/updates", Host="localhost:9000") == 200
    assert status("/", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document") == 200  # a link
    assert status("/updates", Host=f"localhost.{OTHER_SITE}:{port}") == 403
    assert status("/updates", Origin="http://127.0.0.1:1") == status("/updates", Origin="null") == 403
    assert status("/usage/one", Sec_Fetch_Site="same-site") == 403
    assert (status("/updates", "POST"), status("/..%2fserver.py")) == (405, 404)

    browser.get(f"http://{OTHER_SITE}:{port}/")  # as after DNS rebinding
    assert "answers only its own page" in texts(browser, "body")[0]
    # Served by a port of its own, which has no policy that would stop it from trying.
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as site:
        threading.Thread(target=site.serve_forever, args=(0.05,), daemon=True).start()
        browser.get(f"http://{OTHER_SITE}:{site.server_port}/")
        attempt = "fetch(arguments[0]).then(() => 'read', () => 'refused').then(arguments[1])"
        outcomes = [browser.execute_async_script(attempt, each) for each in ("/", f"{url}usage/none")]
        site.shutdown()
    assert outcomes == ["read", "refused"]


def test_it_says_when_it_is_out_of_date_and_recovers(control_plane, page):
    subjects = control_plane.api.get(BINDING)["subjects"]
    control_plane.api.patch(BINDING, {"subjects": None})
    try:
        shows(page, "#line", ["Out of date"])
        assert "forbidden" in texts(page, "#top .note")[0]
        assert texts(page, ".slice > span") == ["web", "odd"]
    finally:
        control_plane.api.patch(BINDING, {"subjects": subjects})
    shows(page, "#line, .note", ["Live"])


@pytest.mark.parametrize("fault", ["refused", "paused"])
def test_it_does_not_say_live_while_its_watches_bring_nothing(control_plane, nodes, browser, fault):
    with control_plane.scope():
        proxy = control_plane.start_proxy()
        if fault == "refused":
            proxy.answer("GET", "watch=", 503)
        else:
            proxy.pause_watches()
        with ui(proxy.kubeconfig) as url:
            browser.get(url)
            shows(browser, ".slice > span", ["web", "odd"])
            add_pod(control_plane, "team/unheard", assigned("app", "1Gi", nodes[0].uuids[1]), nodeName="one")
            shows(browser, "#line, .slice > span", ["Polling", "web", "unheard", "odd"])
    control_plane.api.delete("/api/v1/namespaces/team/pods/unheard", grace=0)


def test_an_update_loses_no_click_and_no_scroll_position(control_plane, nodes, page):
    for number in range(12):
        add_pod(control_plane, f"queue/pod-{number}", sized(app="20Gi"))
    says(page, "#waiting h2", "13")
    waiting = find(page, "#waiting ul")
    page.execute_script("arguments[0].scrollTop = 150", waiting)
    ActionChains(page).click_and_hold(find(page, '[data-node="one"] .slice')).perform()
    add_pod(control_plane, "queue/placed", assigned("app", "1Gi", nodes[0].uuids[0]), nodeName="one")
    says(page, ".slice", "placed")
    ActionChains(page).release().perform()
    shows(page, "dialog h2", ["one"])
    assert waiting.get_property("scrollTop") == 150
    control_plane.api.request("DELETE", "/api/v1/namespaces/queue/pods?gracePeriodSeconds=0")
    shows(page, ".slice > span", ["web", "odd", "web"])


def test_the_roomiest_gpu_is_one_click_away_and_back_closes_its_panel(nodes, page, url):
    resize(page, 320, 600)
    click(page, "#roomiest")
    assert find(page, "dialog .chosen").get_attribute("data-gpu") == nodes[0].uuids[1]
    assert find(page, "dialog").get_property("scrollWidth") <= 320
    assert find(page, "dialog td").size["width"] > 200
    page.back()
    shows(page, "dialog", [])
    assert page.current_url == url


def test_a_namespaces_page_counts_only_that_namespace(control_plane, nodes, browser):
    add_pod(control_plane, "default/beside", assigned("app", "2Gi", nodes[0].uuids[0]), nodeName="one")
    with ui(control_plane.kubeconfig, "-n", "team") as url:
        browser.get(url)
        shows(browser, ".figure b", ["4Gi", "1", "1"])
    control_plane.api.delete("/api/v1/namespaces/default/pods/beside", grace=0)


def test_trouble_stands_out(control_plane, nodes, page):
    lab, cordon = control_plane, keys.CORDON_PREFIX + nodes[0].uuids[1]
    add_pod(lab, "team/large", assigned("app", "16Gi", nodes[0].uuids[1]), nodeName="one")
    lab.api.patch(nodes[0].path, {"metadata": {"annotations": {cordon: "a fan rattles"}}})
    lab.api.delete("/api/v1/namespaces/team/pods/large", grace=600)
    shows(
        page,
        ".gpu .problem, .terminating > span, .quota.over small",
        ["large", "a fan rattles", "125% of its 16Gi quota"],
    )
    lab.api.delete("/api/v1/namespaces/team/pods/large", grace=0)
    lab.api.patch(nodes[0].path, {"metadata": {"annotations": {cordon: None}}})
    shows(page, ".gpu .problem, .terminating, .quota.over", [])


def test_the_page_rounds_as_the_commands_do(page):
    sizes = [
        0,
        1023,
        1024,
        1280,
        1331,
        1792,
        10_291,
        81_559,
        161_280,
        2**20 - 1,
        2**20,
        5 * 2**18,
        655_360_000,
    ]
    script = "import('./words.js').then(({size}) => arguments[1](arguments[0].map((pair) => size(...pair))))"
    pairs = [(mib, whole) for mib in sizes for whole in (None, 81_920)] + [(20, 81_920)]
    assert page.execute_async_script(script, pairs) == [roughly(*pair) for pair in pairs]


def test_an_author_gets_a_page_of_their_own_pods(control_plane, nodes, browser):
    with ui(people.author(control_plane, "team")) as url:
        browser.get(url)
        shows(browser, "#slices td b, #waiting .title b", ["web", "team/late"])
        assert "gpuslice-viewer would add" in texts(browser, "#notes")[0]
        click(browser, '#top [value="gpus"]')
        assert find(browser, ".slice").size["width"] < find(browser, ".bar").size["width"] / 2
        add_pod(control_plane, "team/brief", assigned("app", "1Gi", nodes[1].uuids[0]), nodeName="two")
        click(browser, '[data-node="two"]')
        control_plane.api.delete("/api/v1/namespaces/team/pods/brief", grace=0)
        shows(browser, "dialog p", ["None of the pods shown here is on this node."])
        control_plane.api.delete("/api/v1/namespaces/team/pods/late", grace=0)
        shows(browser, "#waiting li", [])
    shows(browser, "#line", ["Disconnected"])


def test_someone_who_may_list_but_not_watch_is_told_so_and_still_sees_changes(control_plane, nodes, browser):
    add_namespace(control_plane, "listers")
    with ui(people.author(control_plane, "listers", verbs=["list"])) as url:
        browser.get(url)
        shows(browser, "#line", ["Polling"])
        add_pod(control_plane, "listers/new", sized(app="2Gi"))
        shows(browser, "#waiting .title b", ["listers/new"])


@pytest.mark.long
def test_eight_thousand_gpus_are_a_map_that_can_be_searched(control_plane, nodes, browser, tmp_path):
    """Last, because it leaves the cluster large."""
    lab, names = control_plane, [f"node-{number:04}" for number in range(500)]
    sizes = [[GPU_MIB] * 16] * 499 + [[GPU_MIB] * 12]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lab.add_node, names, sizes))
    add_residents(lab, names, 12, 0, 4)
    with ui(lab.kubeconfig) as url:
        browser.get(url)
        shows(browser, "#shown", ["8,000 GPUs on 502 nodes"])
        assert len(texts(browser, ".map .column")) == 8000
        lab.api.patch("/api/v1/nodes/node-0250", {"spec": {"unschedulable": True}})
        shows(browser, '.chip[value="cordoned"] b', ["17"])
        assert len(texts(browser, '[data-node="node-0250"] .column.cordoned')) == 16
        assert min(find(browser, '[data-node="one"]').size.values()) >= 24
        press(browser, "/", "resident-0001999")
        says(browser, ".found", "default/resident-0001999")
        shows(browser, ".bars .title b, .slice:not(.faded) > span", ["node-0499", "resident-0001999"])
    by_name = tmp_path / "kubeconfig"  # so that the listings come compressed, as from a distant server
    by_name.write_text(lab.kubeconfig.read_text().replace("https://127.0.0.1", "https://localhost"))
    summary = people.run(by_name, "status").stdout
    assert summary.startswith("8,000 GPUs on 502 nodes")
    assert "1 node (node-0250): the node is cordoned" in summary
    assert len(summary.splitlines()) < 30
