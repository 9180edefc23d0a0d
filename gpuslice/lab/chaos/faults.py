"""The faults. Each strikes, lasts a while, and returns when its victim is back.

Faults of one lane take turns, and those of different lanes overlap. Each waits for something to hit, so
that none is counted in vain.
"""

import contextlib
import json
import random
import signal
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import NamedTuple

from gpuslice.lab.api import path_of
from gpuslice.lab.chaos.clocks import CLOCK_SECONDS
from gpuslice.lab.chaos.containers import REPAIR_SECONDS
from gpuslice.lab.chaos.rules import is_holder
from gpuslice.lab.chaos.stage import RealPart, Stage
from gpuslice.lab.chaos.states import is_leaving
from gpuslice.lab.checker import has_finished
from gpuslice.lab.controlplane.handmade_nodes import LEASES
from gpuslice.lab.errors import InvariantError
from gpuslice.lab.processes.workspace import Process
from gpuslice.lab.proxies.api_server import Proxy, Rule
from gpuslice.lab.standin.daemon.machine import Container
from gpuslice.lab.standin.driver.events import PAGE_FAULT
from gpuslice.lab.standin.driver.model import Code

_BINDINGS = ("POST", "/binding")
# The extender gives a Binding up after 4 s, and counts on its landing within 7 s or never.
_LONGEST_DELAY_SECONDS = 4.5
_SECONDS_TO_LOSE_THE_LEASE = 14
_SECONDS_TO_GIVE_UP_A_CALL = 9
_SKEWS_SECONDS = (-600, -90, -5, 5, 90, 600)


def kill_the_leader(stage: Stage, rng: random.Random) -> None:
    with stage.down(leader := stage.leader()):
        leader.kill()
        stage.crew.sleep(rng.uniform(0, 3))


def stop_the_leader(stage: Stage, _: random.Random) -> None:
    with stage.down(leader := stage.leader()):
        leader.stop()


def freeze_the_leader(stage: Stage, rng: random.Random) -> None:
    """It thaws in its own term, between terms, or in its successor's."""
    with stage.down(leader := stage.leader()):
        leader.send_signal(signal.SIGSTOP)
        stage.crew.sleep(rng.choice((2, 7, _SECONDS_TO_LOSE_THE_LEASE)))
        leader.send_signal(signal.SIGCONT)


def cut_the_leader_off(stage: Stage, rng: random.Random) -> None:
    """From the API server, until the standby has taken over. The other programs still reach it."""
    leader = stage.leader()
    [standby] = set(stage.replicas) - {leader}
    with stage.extender_proxies[stage.replicas.index(leader)].cut_off():
        stage.crew.until(standby.leads, "the standby to take over from a leader that is cut off")
        if stage.crew.insist(leader.leads, f"{leader.name} to answer"):
            raise InvariantError([f"{leader.name} is cut off from the API server, and both replicas lead"])
        stage.crew.sleep(rng.uniform(0, 2))


def part_the_replicas(stage: Stage, rng: random.Random) -> None:
    """Both still reach the API server. Only a standby forwards, so its kube-scheduler must be at work."""
    links, resets = [replica.link for replica in stage.replicas if replica.link], rng.random() < 0.3
    leader, before = stage.leader(), sum(link.stopped for link in links)
    assert leader.scheduler

    def has_struck() -> bool:
        """Or another fault has made the standby the leader, which forwards nothing."""
        others = (replica for replica in stage.replicas if replica is not leader)
        return sum(link.stopped for link in links) > before or any(each.leads() for each in others)

    with stage.schedulers_stay, contextlib.ExitStack() as stack:
        for link in links:
            stack.enter_context(link.cut(resets=resets))
        with stage.down(leader.scheduler):
            leader.scheduler.stop()
            stage.crew.until(has_struck, "a call to be forwarded")
        stage.crew.sleep(rng.choice((1, 3, _SECONDS_TO_GIVE_UP_A_CALL)))


def skew_the_replicas(stage: Stage, rng: random.Random) -> None:
    """One clock jumps ahead and one behind, and then they trade places. They stay so until the next time."""
    seconds = rng.choice(_SKEWS_SECONDS)
    for sign in (1, -1):
        stage.skews[0].seconds.value, stage.skews[1].seconds.value = sign * seconds, -sign * seconds
        _wait_for_bindings(stage, f"pods to be bound by replicas whose clocks are {abs(seconds)} s out")


def skew_the_enforcer(stage: Stage, rng: random.Random) -> None:
    """Its clock stays so until the next time."""
    real, since = busy_node(stage), time.time()
    real.skew.seconds.value = seconds = rng.choice(_SKEWS_SECONDS)

    def is_renewed() -> bool:
        renewed_at = stage.lab.api.get(f"{LEASES}/{real.node.name}")["spec"]["renewTime"]
        return since < datetime.fromisoformat(renewed_at).timestamp() < time.time() + CLOCK_SECONDS

    stage.crew.until(is_renewed, f"an enforcer whose clock is {seconds:+} s out to renew with the true time")


def restart_kube_scheduler(stage: Stage, rng: random.Random) -> None:
    """Both, since either may be the active one."""
    end = rng.choices((Process.stop, Process.kill), (3, 1))[0]
    with stage.schedulers_stay, contextlib.ExitStack() as stack:
        for scheduler in stage.schedulers:
            stack.enter_context(stage.down(scheduler))
            end(scheduler)


def restart_the_api_server(stage: Stage, _: random.Random) -> None:
    with stage.api_server_stays, stage.down(server := stage.lab.plane.api_server):
        server.kill()


def end_watches(end: Callable[[Proxy], int], stage: Stage, rng: random.Random) -> None:
    """Some fall behind first, so that their readers act on an old picture."""
    behind = rng.choice(("", "/pods", "/pods", "/nodes"))
    for proxy in stage.proxies:
        proxy.pause_watches(behind)
    stage.crew.sleep(rng.choice((0, 1, 3, 6)))
    stage.crew.until(lambda: sum(map(end, stage.proxies)), "an open watch")
    for proxy in stage.proxies:
        proxy.resume_watches()


def answer(status: int, stage: Stage, rng: random.Random) -> None:
    method = rng.choice(("*", "*", "POST", "PATCH"))
    _keep(stage, [proxy.answer(method, "", status) for proxy in stage.proxies], rng.uniform(0.5, 3))


def delay_bindings(stage: Stage, rng: random.Random) -> None:
    hold = rng.choice((Proxy.hold, Proxy.hold, Proxy.hold_reply))
    rules = [hold(proxy, *_BINDINGS) for proxy in stage.extender_proxies]
    _keep(stage, rules, rng.uniform(1, _LONGEST_DELAY_SECONDS))


def drop_replies_to_bindings(stage: Stage, rng: random.Random) -> None:
    _keep(stage, [proxy.drop_reply(*_BINDINGS) for proxy in stage.extender_proxies], rng.uniform(0.5, 3))


def restart_the_enforcer(stage: Stage, rng: random.Random) -> None:
    with _without_nri(stage) as real, stage.down(real.enforcer):
        rng.choice((Process.kill, Process.kill, Process.stop))(real.enforcer)
        stage.crew.sleep(rng.uniform(0, 3))


def restart_containerd(stage: Stage, rng: random.Random) -> None:
    with _without_nri(stage) as real, stage.down(real.node.containerd):
        rng.choice((Process.kill, Process.stop))(real.node.containerd)
        stage.crew.sleep(rng.uniform(0, 1))


def restart_the_kubelet(stage: Stage, rng: random.Random) -> None:
    with stage.down(kubelet := busy_node(stage).node.kubelet):
        rng.choice((Process.kill, Process.stop))(kubelet)
        stage.crew.sleep(rng.uniform(0, 2))


def reboot_the_node(stage: Stage, _: random.Random) -> None:
    # The lab asks the API server whether the node is back.
    with _without_nri(stage) as real, stage.api_server_stays:
        with stage.down(real.enforcer), stage.down(real.node.kubelet):
            real.enforcer.kill()
            real.node.reboot()
        real.node.start_device_plugin()


def delete_a_holder(stage: Stage, rng: random.Random) -> None:
    history, grace = busy_node(stage).history, rng.choice((0, None))

    def slices_of(holder: str) -> bool:
        return any(holder in _holders_of(container) for container in history.running)

    def delete_one() -> str | None:
        for holder in filter(is_holder, stage.history.pods()):
            if slices_of(uid := holder["metadata"]["uid"]):
                stage.lab.api.discard(path_of(holder), grace)
                return str(uid)
        return None

    uid = stage.crew.until(delete_one, "a holder with a running slice")
    stage.crew.until(lambda: not slices_of(uid), "the slices of a deleted holder to end")


def fail_driver_calls(stage: Stage, rng: random.Random) -> None:
    real = busy_node(stage)
    driver, code = real.node.driver, rng.choice((Code.UNKNOWN, Code.OPERATING_SYSTEM))
    switch: Callable[[bool], None] = rng.choice(
        (
            lambda on: driver.fail("set", code if on else None),
            lambda on: driver.fail("get", code if on else None),
            driver.ignore_sets,
            driver.stall,
        )
    )
    with real.history.unrepairable():
        switch(True)
        stage.crew.sleep(REPAIR_SECONDS)  # so that the enforcer's round of the limits meets it
        switch(False)


def lose_limits(stage: Stage, _: random.Random) -> None:
    real = busy_node(stage)
    with real.history.excusing():
        real.node.driver.forget_limits()
    stage.crew.until(real.history.all_limited, "the enforcer to repair the limits")


def raise_xids(stage: Stage, rng: random.Random) -> None:
    """A fatal one on a GPU with a slice, and an application's on all the others."""
    real = busy_node(stage)
    driver = real.node.driver
    in_use = stage.crew.until(lambda: {u for each in real.history.running for u in each.limits}, "a slice")
    victim, fatal = rng.choice(sorted(in_use)), rng.choice((48, 95, 119))

    def closed() -> set[str]:
        inventory = stage.lab.api.get(real.node.path)["metadata"]["annotations"]["gpuslice.dev/inventory"]
        return {gpu["uuid"] for gpu in json.loads(inventory)["gpus"] if not gpu["healthy"]}

    def strike() -> set[str]:
        """Again and again, since another fault can keep the news from the API server until it is stale."""
        for uuid in sorted(driver.uuids, key=lambda uuid: uuid == victim):  # so the others' are heard first
            driver.raise_xid(uuid, fatal if uuid == victim else PAGE_FAULT)
        return closed()

    if (found := stage.crew.until(strike, f"Xid {fatal} to close {victim}")) != {victim}:
        raise InvariantError([f"Xid {fatal} on {victim}, and {PAGE_FAULT} elsewhere, closed {sorted(found)}"])
    stage.crew.until(lambda: not closed(), f"{victim} to open again")


def restart_mps(stage: Stage, rng: random.Random) -> None:
    """Its clients lose their contexts, and it forgets every compute ceiling."""
    real = busy_node(stage)
    stage.crew.until(real.node.driver.mps_clients, "an sm-sharing slice on the real node")
    with real.history.excusing(), real.history.unrepairable():
        real.node.stop_mps()
        stage.crew.sleep(rng.uniform(0, 3))
        real.node.driver.call("mps.start")
    for each in real.node.driver.containers():
        shares_sms = "sm-sharing" in each.annotations.values()
        if each.running and shares_sms and not each.compute_percent:  # its owner gives it up
            path = f"/api/v1/namespaces/{each.namespace}/pods/{each.pod}"
            stage.crew.insist(partial(stage.lab.api.discard, path), f"{each.pod} to be deleted")


def hang_mps(stage: Stage, _: random.Random) -> None:
    """It answers no command, and a process that starts meanwhile runs outside it, with no error."""
    real = busy_node(stage)
    with real.history.excusing(), real.history.unrepairable():
        real.node.driver.set_mps_server("hung")
        stage.crew.sleep(REPAIR_SECONDS)  # so that the enforcer's round meets it
        real.node.driver.set_mps_server("Ready")


def _wait_for_bindings(stage: Stage, what: str) -> None:
    """Over longer than a Binding that was already under way can take."""
    stage.crew.sleep(_LONGEST_DELAY_SECONDS)
    before = stage.history.counts["bound"]
    stage.crew.until(lambda: stage.history.counts["bound"] > before, what)


def _keep(stage: Stage, rules: list[Rule], seconds: float) -> None:
    with contextlib.ExitStack() as stack:
        for rule in rules:
            stack.enter_context(rule)
        stage.crew.until(lambda: any(rule.requests for rule in rules), f"a call to {rules[0].action}")
        stage.crew.sleep(seconds)


def _holders_of(container: Container) -> set[str]:
    return set(filter(None, container.annotations.get("gpuslice.dev/holders", "").split(",")))


def busy_node(stage: Stage) -> RealPart:
    real = stage.real
    assert real
    stage.crew.until(lambda: any(each.limits for each in real.history.running), "a slice on the real node")
    return real


@contextlib.contextmanager
def _without_nri(stage: Stage) -> Iterator[RealPart]:
    """A container that is created before such a fault, and starts during it, has no limit at first."""
    real = busy_node(stage)

    def connections() -> int:
        return real.enforcer.log.read_text().count("connected to containerd")

    def all_held() -> bool:
        live = (pod for pod in stage.history.pods() if not (has_finished(pod) or is_leaving(pod)))
        needed = {uid for container in real.history.running for uid in _holders_of(container)}
        return needed <= {pod["metadata"]["uid"] for pod in live}

    stage.crew.until(all_held, "slices with no holder to end")  # only a running enforcer guards their GPU
    before = connections()
    with real.history.excusing(), real.history.unrepairable():
        yield real
        stage.crew.until(lambda: connections() > before, "the enforcer to reach the runtime")


class Kind(NamedTuple):
    name: str
    strike: Callable[[Stage, random.Random], None]
    lane: str
    weight: int  # those that stop placement for long are rare, or few pods would be placed


OF_THE_NODE = NODE, NODE_CLOCK = "node", "node's clock"
# In this order they wait least for something to hit. The slices that the last ones end are slow to come back.
KINDS = (
    Kind("part the replicas", part_the_replicas, "replicas", 3),
    Kind("freeze the leader", freeze_the_leader, "replicas", 4),
    Kind("cut the leader off", cut_the_leader_off, "replicas", 2),
    Kind("kill the leader", kill_the_leader, "replicas", 3),
    Kind("stop the leader", stop_the_leader, "replicas", 2),
    Kind("restart kube-scheduler", restart_kube_scheduler, "schedulers", 4),
    Kind("skew the replicas' clocks", skew_the_replicas, "clocks", 5),
    Kind("skew the enforcer's clock", skew_the_enforcer, NODE_CLOCK, 3),
    Kind("restart the API server", restart_the_api_server, "API server", 3),
    Kind("cut watches", partial(end_watches, Proxy.cut_watches), "watches", 12),
    Kind("expire watches", partial(end_watches, Proxy.expire_watches), "watches", 12),
    Kind("answer 429", partial(answer, 429), "calls", 8),
    Kind("answer 500", partial(answer, 500), "calls", 8),
    Kind("delay bindings", delay_bindings, "Bindings", 11),
    Kind("drop replies to bindings", drop_replies_to_bindings, "Bindings", 11),
    Kind("delete a holder", delete_a_holder, NODE, 4),
    Kind("lose limits", lose_limits, NODE, 2),
    Kind("restart the enforcer", restart_the_enforcer, NODE, 4),
    Kind("restart containerd", restart_containerd, NODE, 3),
    Kind("fail driver calls", fail_driver_calls, NODE, 4),
    Kind("raise Xids", raise_xids, NODE, 2),
    Kind("hang MPS", hang_mps, NODE, 2),
    Kind("restart MPS", restart_mps, NODE, 2),
    Kind("restart the kubelet", restart_the_kubelet, NODE, 3),
    Kind("reboot the node", reboot_the_node, NODE, 2),
)


def draw(rng: random.Random, count: int, *, real_node: bool, shuffled: bool) -> list[Kind]:
    """Every kind once, if the count allows, and the rest by weight."""
    kinds = [kind for kind in KINDS if real_node or kind.lane not in OF_THE_NODE]
    more = rng.choices(kinds, [kind.weight for kind in kinds], k=max(count - len(kinds), 0))
    return rng.sample(kinds + more, count) if shuffled else (kinds + more)[:count]
