"""How soon a change reaches the console's open pages, on a large fleet, and what they cost the API server.

One page is an admin's, in Chromium, and counts once it has drawn the change. The others only read the
stream, because their browsers would be on other machines.
"""

import asyncio
import contextlib
import re
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from selenium.webdriver import Chrome

from benchmarks.browser import start_chromium
from benchmarks.cluster import GPU_MIB, GPUSLICE, assignment, pod, set_policy
from benchmarks.figure import Figure
from benchmarks.residents import add_residents
from gpuslice.core.policy.spec import NAME
from gpuslice.core.request import keys
from gpuslice.kube.policy import PATH as POLICIES
from gpuslice.lab.cluster import Lab
from gpuslice.lab.controlplane.credentials import ADMIN

_NODES, _GPUS, _SLICED = 1000, 8, 10
_ADMINS, _AUTHORS = 10, 40  # each author has a namespace and a team of her own, so that no two share a view
_CHANGES = 20
_RBAC = "/apis/rbac.authorization.k8s.io/v1"
# Ends once the headline counts this many pods, and that frame has been drawn.
_UNTIL_DRAWN = """
const [pods, done] = arguments;
(function look() {
  const counts = [...document.querySelectorAll(".figure b")].some((each) => each.textContent === pods);
  requestAnimationFrame(counts ? () => done() : look);
})();
"""


def measure() -> Iterator[Figure]:
    with Lab(controllers=False, watch_cache=True) as lab:
        set_policy(lab)
        names = [f"node-{number:04}" for number in range(_NODES)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lab.add_node, names, [[GPU_MIB] * _GPUS] * _NODES))
        add_residents(lab, names, _GPUS, 0, _SLICED)
        authors = [_add_author(lab, number) for number in range(_AUTHORS)]
        _add_teams(lab)
        before = _open_watches(lab)
        with _console(lab) as url, start_chromium({}) as browser:
            delays, alone, crowded = asyncio.run(_watch(lab, url, browser, authors))
    pages, slowest = _ADMINS + _AUTHORS, max(delays)
    yield Figure(
        f"A change reaches the console's pages, with {_NODES * _GPUS:,} GPUs and {pages} pages open",
        f"median {statistics.median(delays):.1f} s, slowest {slowest:.1f} s",
        "",
        "< 2 s",
        slowest < 2,
    )
    yield Figure(
        f"The console's watches, with {pages} pages open",
        str(crowded - before),
        f"with one page: {alone - before}",
        "the same",
        crowded == alone > before,
    )


def _add_author(lab: Lab, number: int) -> str:
    """Returns her token."""
    name = f"team-{number}"
    named, accounts = {"metadata": {"name": name}}, f"/api/v1/namespaces/{name}/serviceaccounts"
    lab.api.create("/api/v1/namespaces", named)
    lab.api.create(accounts, named)
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}
    lab.api.create(f"{_RBAC}/namespaces/{name}/roles", {**named, "rules": [rule]})
    binding = {
        "roleRef": {"kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name}],
    }
    lab.api.create(f"{_RBAC}/namespaces/{name}/rolebindings", {**named, **binding})
    _add_pod(lab, number, "first")
    _add_waiting_pod(lab, name)
    return str(lab.api.create(f"{accounts}/{name}/token", {"spec": {}})["status"]["token"])


def _add_teams(lab: Lab) -> None:
    names = ["default", *(f"team-{number}" for number in range(_AUTHORS))]
    teams = [{"name": name, "namespaces": [name], "guaranteed": "80Gi"} for name in names]
    lab.api.patch(f"{POLICIES}/{NAME}", {"spec": {"teams": teams}})


def _add_waiting_pod(lab: Lab, namespace: str) -> None:
    body, pods = pod("waiting", {keys.MIB: str(2 * GPU_MIB)}), f"/api/v1/namespaces/{namespace}/pods"
    body["metadata"]["namespace"] = namespace
    lab.api.create(pods, body)
    refused = {"type": "PodScheduled", "status": "False", "message": f"{keys.FILTER_REFUSAL}no room"}
    lab.api.patch(f"{pods}/waiting/status", {"status": {"conditions": [refused]}})


def _add_pod(lab: Lab, author: int, name: str) -> None:
    node, namespace = f"node-{author:04}", f"team-{author}"
    body = pod(name, assignment(node, _GPUS - 1, 1024), nodeName=node)
    body["metadata"]["namespace"] = namespace
    lab.api.create(f"/api/v1/namespaces/{namespace}/pods", body)


@contextlib.contextmanager
def _console(lab: Lab) -> Iterator[str]:
    address = f"127.0.0.1:{lab.workspace.free_port()}"
    command = [str(GPUSLICE), "console", f"--kubeconfig={lab.kubeconfig}", f"--listen={address}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise RuntimeError("the console did not start")
            yield f"http://{address}/"
        finally:
            process.kill()


def _open_watches(lab: Lab) -> int:
    """By the API server's own count."""
    metrics = lab.api.get("/metrics")["message"]
    return sum(
        map(int, re.findall(r'(?m)^apiserver_longrunning_requests\{.*verb="WATCH".*\} (\d+)', metrics))
    )


class _Page:
    def __init__(self, session: aiohttp.ClientSession, url: str, token: str) -> None:
        self._seen: dict[bytes, float] = {}
        self._news = asyncio.Condition()
        self.reading = asyncio.create_task(self._read(session, url, token))

    async def shown_at(self, name: str) -> float:
        async with asyncio.timeout(120), self._news:
            return await self._news.wait_for(lambda: self._seen.get(name.encode(), 0.0))

    async def _read(self, session: aiohttp.ClientSession, url: str, token: str) -> None:
        async with session.get(f"{url}updates", headers={"Authorization": f"Bearer {token}"}) as response:
            async for line in response.content:
                async with self._news:
                    for name in re.findall(rb'"pod":"(first|new-\d+)"', line):
                        self._seen.setdefault(name, time.perf_counter())
                    self._news.notify_all()


async def _drawn_at(browser: Chrome, new_pods: int) -> float:
    pods = _NODES * _SLICED + _AUTHORS + new_pods
    await asyncio.to_thread(browser.execute_async_script, _UNTIL_DRAWN, f"{pods:,}")
    return time.perf_counter()


async def _watch(lab: Lab, url: str, browser: Chrome, tokens: list[str]) -> tuple[list[float], int, int]:
    """How long each new pod takes to reach its last page, and the watches with one page and with all."""
    admin = lab.plane.credentials.tokens[ADMIN]
    browser.get(url)
    browser.execute_script("sessionStorage.token = arguments[0]", admin)
    browser.refresh()
    await _drawn_at(browser, 0)
    alone = _open_watches(lab)
    endless = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(timeout=endless, read_bufsize=2**25) as session:
        admins = [_Page(session, url, admin) for _ in range(_ADMINS - 1)]
        authors = [_Page(session, url, token) for token in tokens]
        await asyncio.gather(*(page.shown_at("first") for page in admins + authors))
        delays = []
        for number in range(_CHANGES):
            started, name = time.perf_counter(), f"new-{number}"
            await asyncio.to_thread(_add_pod, lab, number, name)
            streams = (page.shown_at(name) for page in (*admins, authors[number]))
            delays.append(max(await asyncio.gather(_drawn_at(browser, number + 1), *streams)) - started)
        crowded = await asyncio.to_thread(_open_watches, lab)
        for page in admins + authors:
            page.reading.cancel()
    return delays, alone, crowded
