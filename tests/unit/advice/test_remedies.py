"""Every remedy that `why` offers lets the pod run, once it is carried out in a random cluster."""

import os
import random
from collections import Counter

import pytest

from gpuslice.advice.rollouts import Rollout
from gpuslice.core.request import keys
from tests.builders import GI, SM_SHARING, container, portion, sized
from tests.unit.advice.follow import STEPS, Reader, members_of
from tests.unit.advice.scene import REQUIRED, Scene
from tests.unit.extender.rig import gi
from tests.virtual_time import in_virtual_time

# With too few scenes, some kinds of remedy never come up.
SEEDS = range(max(int(os.environ.get("GPUSLICE_FUZZ_EXAMPLES", "0")), 300))
TAINT = {"key": "team", "effect": "NoSchedule"}
TWO_GPUS = {"gpu-fraction-num-devices": "2"}
LINKED = TWO_GPUS | {keys.NVLINK: "required"}
WEB = {"matchLabels": {"app": "web"}}
SPREAD = {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": WEB}
APART = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "host", "labelSelector": WEB}]}}


class Dice(random.Random):
    """A theme makes one kind of trouble likely, so that few scenes are enough to meet the rare remedies."""

    def __init__(self, seed):
        super().__init__(seed)
        self.theme = self.choice(["memory", "rules", "nodes", "budgets"])

    def odds(self, theme):
        return 2 if theme == self.theme else 8

    def one_in(self, count):
        return self.randrange(count) == 0

    def some(self, count, **options):
        return {key: value for key, value in options.items() if self.one_in(count)}


async def random_scene(dice):
    """It has a pod called p, which may be waiting."""
    quotas = [{"namespace": "default", "gpuMemory": f"{dice.randint(8, 40)}Gi"}]
    scene = Scene(dice.some(4, quotas=quotas, borrowing={"maxGpus": dice.randint(0, 2)}))
    for name in "abc"[: dice.randint(2, 3) if dice.theme == "rules" else dice.randint(1, 2)]:
        model = {"model": dice.choice(["T4", "A10"]), "totalMiB": (mib := dice.choice([16, 24]) * GI)}
        count, labels = dice.randint(1, 2), {"host": name, "zone": dice.choice("xy")}
        gpus = count if dice.one_in(4) else [model | {"usableMiB": mib}] * count
        scene.add_node(name, gpus, labels=labels)
    for number in range(dice.randint(2, 6)):
        await add_tenant(scene, dice, f"t{number}")
    for name, node in scene.nodes.items():
        node["spec"] |= dice.some(dice.odds("nodes") + 3, taints=[TAINT], unschedulable=True)
        scene.report(name)
        has_tenants = any(each["metadata"]["namespace"] != "gpuslice" for each in scene.on(name))
        if has_tenants and dice.one_in(dice.odds("nodes") + 3):
            scene.most_pods[name] = len(scene.on(name))
    for name in dice.sample(["web", "api", "batch", "batch.too"], dice.randint(0, 4)):
        scene.put_budget(name, name.partition(".")[0], dice.choice([0, 0, 1]))
    add_subject(scene, dice)
    return scene


async def add_tenant(scene, dice, name):
    owner = dice.choice([{"replica_of": "web-v1"}, {"replica_of": "api-v1"}, {"labels": {"app": "batch"}}])
    request = sized(app=f"{dice.randint(2, 14)}Gi") | (SM_SHARING if dice.one_in(8) else {})
    app = container("app", resources={"requests": dice.some(3, cpu="3", memory="24Gi")})
    more = dice.some(4, namespace="other") if "labels" in owner else {}
    scene.create(name, request, containers=[app], priority=dice.choice([0, 0, 5]), **owner, **more)
    scene.pods[name]["spec"]["preemptionPolicy"] = "Never"
    if not await scene.play_out(name, rounds=3):
        scene.end(name)


def add_subject(scene, dice):
    gib = dice.randint(2, 10) if dice.theme in ("rules", "nodes") else dice.randint(8, 18)
    request = portion(dice.choice([0.5, 0.9])) if dice.one_in(6) else sized(app=f"{gib}Gi")
    containers = [
        container("app", resources={"requests": dice.some(dice.odds("nodes"), cpu="6", memory="48Gi")})
    ]
    if keys.PORTION not in request and dice.one_in(6):
        request |= sized(helper="3Gi")
        containers.append(container("helper"))
    for extra in (SM_SHARING, {keys.ALLOW_GPUS: "A10"}, TWO_GPUS, LINKED):
        request |= extra if dice.one_in(dice.odds("memory") * 2) else {}
    scene.claim_zones["data"] = dice.choice("xy")
    rules = dice.some(
        dice.odds("rules") + 1,
        nodeSelector={"zone": "x"},
        topologySpreadConstraints=[dict(SPREAD)],
        affinity=APART,
        volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    )
    revision = dice.choice([None, "web-v1", "web-v2"])
    scene.rollout = Rollout(replaces=revision == "web-v2", available=99) if revision else None
    scene.create(
        "p", request, containers=containers, labels={"app": "web"}, replica_of=revision,
        priority=9 if dice.one_in(dice.odds("budgets") - 1) else 0, **rules,
    )  # fmt: skip


async def waiting_scene(seed):
    """In some, the extender has begun to act for the pod."""
    scene = await random_scene(dice := Dice(seed))
    await scene.schedule("p")
    for _ in range(dice.choice([0, 0, 2])):
        await scene.round(1)
    return scene


async def shared_scene(seed):
    """Teams share it, and others may wait ahead of p, with or without a hold. p may be one of a group."""
    dice, sizes = Dice(seed), [2, 4, 8, 12, 16]
    ours = {"name": "ours", "namespaces": ["default", "ci"]}
    ours |= dice.choice([{}, {"guaranteed": "24Gi"}, {"max": f"{dice.choice([16, 24])}Gi"}])
    theirs = {"name": "theirs", "namespaces": ["other"], **dice.some(2, guaranteed="8Gi")}
    queue = {"holdAfterSeconds": dice.choice([3, 3000]), "maxHeldPercent": 50}
    scene = Scene({"teams": [ours, theirs], "queue": queue}, a=[16 * GI], b=[16 * GI] * dice.randint(1, 2))
    for number in range(dice.randint(3, 7)):
        namespace = dice.choice(["default", "ci", "other", "other"])
        await scene.submit(
            f"t{number}", gi(dice.choice(sizes)), namespace=namespace, preemptionPolicy="Never"
        )
        if not scene.node_of(f"t{number}") and dice.one_in(2):
            scene.end(f"t{number}")
        scene.now += 1
    scene.now += dice.choice([0, 100])
    await scene.round(1, retry=True)
    size, request = dice.choice([1, 1, 2, 3]), gi(dice.choice(sizes))
    priority = dice.choice([0, 0, 0, 9])
    for name in ["p", "p-1", "p-2"][: max(size - dice.one_in(3), 1)]:
        await scene.submit(name, request | {keys.GROUP_SIZE: str(size)}, owner="p", priority=priority)
    await scene.wait(dice.choice([0, 0, 5]))
    return scene


def are_the_victims(named, scene, is_alone):
    """Other pods that wait may have victims of their own."""
    return named == set(scene.evicted) if is_alone else named <= set(scene.evicted)


@pytest.mark.long
@in_virtual_time
async def test_every_remedy_lets_the_pod_run():
    followed, failures = Counter(), []
    scenes = [(waiting_scene, seed) for seed in SEEDS]
    scenes += [(shared_scene, seed) for seed in SEEDS[: len(SEEDS) * 2 // 3]]
    for build, seed in scenes:
        scene = await build(seed)
        if scene.node_of("p"):
            continue
        report = scene.why("p")
        if report.fits_on and not await scene.play_out(*members_of(scene)):
            failures.append((build.__name__, seed, report.summary))
        if build is shared_scene and report.explanation and not report.explanation.remedies:
            failures.append((build.__name__, seed, "no remedy"))
        for remedy in report.explanation.remedies if report.explanation else ():
            scene = await build(seed)
            reader = Reader(scene, "p", Dice(seed))
            followed[reader.follow(remedy)] += 1
            is_alone = all(scene.node_of(name) or name in members_of(scene) for name in scene.pods)
            if not await scene.play_out(*members_of(scene)):
                failures.append((build.__name__, seed, remedy, scene.reason_of("p")))
            elif reader.victims is not None and not are_the_victims(reader.victims, scene, is_alone):
                failures.append((build.__name__, seed, remedy, scene.evicted))
    assert failures == []
    assert followed.keys() == STEPS.keys(), "the scenes must call for every kind of remedy"
