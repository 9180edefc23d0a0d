"""Thousands of pods at once. Their cluster has no controllers and is not emptied, which halves the time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuslice.lab.cluster import Lab
from gpuslice.lab.waiting import wait_for
from tests.builders import GI, portion
from tests.pods import PODS, wait_until_seen


@pytest.fixture
def lab():
    with Lab(controllers=False) as lab:
        yield lab
        lab.check()


@pytest.mark.long
def test_two_thousand_queued_pods_take_one_write_each_past_a_slow_one(lab, pods):
    proxy = lab.start_proxy()
    extender = lab.start_extender(kubeconfig=proxy.kubeconfig)
    wait_until_seen(extender, *(lab.add_node(f"big-{index}", [80 * GI] * 8, pods=400) for index in range(10)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: pods.create(f"p{index}", portion(0.025)), range(2000)))

    def writes():
        return [path.partition("?")[0] for method, path in list(proxy.requests) if method != "GET"]

    def bindings():
        # A set, because a bind that runs out of time on a loaded machine is repeated.
        return {path for path in writes() if "/p7/" not in path and not path.endswith("/events")}

    def pending():
        unbound = lab.api.items(f"{PODS}?fieldSelector=spec.nodeName=&limit=5")
        return [pod["metadata"]["name"] for pod in unbound]

    with proxy.answer("POST", "/p7/binding", 504) as timed_out:
        lab.start_scheduler(extender)
        # The proxy's record comes first, because the API server reads every pod to find the unbound ones.
        wait_for(
            lambda: len(bindings()) >= 1999 and pending() == ["p7"], "all others to be bound", 300, every=1
        )
    pods.bound("p7")
    assert timed_out.requests
    assert bindings() == {f"{PODS}/p{n}/binding" for n in range(2000) if n != 7}
    # On such a machine a few pods also wait long enough to be told why.
    assert sum(path.endswith("/events") for path in writes()) < 20
