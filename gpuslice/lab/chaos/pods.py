"""The pods of a run, drawn from its seed, and the policy that they live under."""

import itertools
import random
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gpuslice.lab.api import Json
from gpuslice.lab.chaos import groups, moves
from gpuslice.lab.node.images import WORKLOAD_IMAGE

NAMESPACES = ("research", "serving", "students")
HAND_MADE = {"gpuslice.test/kind": "hand-made"}
REAL = {"gpuslice.test/kind": "real"}
SCATTERED = {"gpuslice.test/kind": "scattered"}
CONTESTED = {"gpuslice.test/kind": "contested"}
LARGE = {"gpuslice.test/gpus": "large"}
RATIONED, QUOTA_GIB = NAMESPACES[-1], 100
TRAINING, TRAINING_MAX_GIB = "training", 140
# Two teams with a node to themselves, which is too small for both guarantees.
RIVALS, RIVALS_PODS_PER_SECOND = ("east", "west"), 2

POLICY: Json = {
    "borrowing": {"returnAfterSeconds": 1},
    "defrag": {"enabled": True},
    "pools": [{"name": "large", "nodeSelector": LARGE}],
    "classes": [
        {"name": "notebook", "size": "3Gi", "limit": "6Gi"},
        {"name": "quiet", "size": "0.25", "pool": "large", "maxNeighbours": 1},
    ],
    "quotas": [{"namespace": RATIONED, "gpuMemory": f"{QUOTA_GIB}Gi"}],
    "queue": {"holdAfterSeconds": 3, "minRunSeconds": 1},
    "teams": [
        {"name": "products", "namespaces": list(NAMESPACES[:2]), "guaranteed": "360Gi", "max": "480Gi"},
        {"name": "training", "namespaces": [TRAINING], "guaranteed": "60Gi", "max": f"{TRAINING_MAX_GIB}Gi"},
        *({"name": name, "namespaces": [name], "guaranteed": "32Gi"} for name in RIVALS),
    ],
}
PRIORITIES: dict[str, Json] = {
    "high": {"value": 100},
    "urgent": {"value": 1000},
    "patient": {"value": 2000, "preemptionPolicy": "Never"},
}

Ending = Literal["finished", "deleted", "forced"]
_ENDINGS: tuple[Ending, ...] = ("finished", "deleted", "forced")
_SHAPES = {"plain": 68, "class": 10, "two GPUs": 5, "whole": 2, "several": 10, "preference": 5}
_PORTIONS = ("0.1", "0.125", "0.2", "0.25", "0.33", "0.5", "0.75")
_SIZES_MIB = (512, 1024, 1500, 2048, 4096, 5000, 8192, 12288)
_PODS_PER_CONTEST = 20


class Life(NamedTuple):
    body: Json
    patience: float  # the seconds that it waits to start, before its owner deletes it
    seconds: float  # that it runs
    ending: Ending
    sizes: tuple[str, ...] = ()  # that its owner asks for, one after another, while it runs


def pod(name: str, namespace: str, annotations: dict[str, str], selector: dict[str, str]) -> Json:
    return {
        "metadata": {"name": name, "namespace": namespace, "annotations": annotations},
        "spec": {
            "containers": [_container("app")],
            "nodeSelector": selector,
            "terminationGracePeriodSeconds": 2,
        },
    }


def sized(gib: int) -> dict[str, str]:
    return {"nvidia.com/container.app.gpu-memory.request": f"{gib}Gi"}


def for_hand_made_nodes(rng: random.Random) -> Iterator[Life]:
    for number in itertools.count():
        body = pod(f"pod-{number}", rng.choice(NAMESPACES), _request(rng), HAND_MADE)
        annotations, spec = body["metadata"]["annotations"], body["spec"]
        if rng.random() < 0.15:
            spec["priorityClassName"] = rng.choice(list(PRIORITIES))
        match rng.choices(list(_SHAPES), list(_SHAPES.values()))[0]:
            case "class":
                body["metadata"]["annotations"] = {
                    "gpuslice.dev/class": rng.choice(POLICY["classes"])["name"]
                }
            case "two GPUs":
                annotations["gpu-fraction-num-devices"] = "2"
            case "whole":
                body["metadata"]["annotations"] = {"gpuslice.dev/whole-gpus": "1"}
            case "several":
                body["metadata"]["annotations"] = _sized(rng, "app") | _sized(rng, "helper")
                field, extra = rng.choice(
                    [
                        ("containers", {}),
                        ("initContainers", {}),
                        ("initContainers", {"restartPolicy": "Always"}),
                    ]
                )
                spec.setdefault(field, []).append(_container("helper") | extra)
            case "preference":  # kube-scheduler may then bind it to a node other than the reserved one
                term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-0"]}]}
                preferred = [{"weight": 100, "preference": term}]
                spec["affinity"] = {
                    "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
                }
        # A few outlast several leaders, who each have to learn of them from the API server.
        seconds = rng.uniform(20, 60) if rng.random() < 0.02 else rng.expovariate(1 / 2)
        sizes = tuple(f"{mib}Mi" for mib in rng.choices(_SIZES_MIB, k=rng.choice((0, 0, 0, 1, 3))))
        yield Life(body, rng.uniform(1, 25), seconds, rng.choice(_ENDINGS), sizes)


def in_groups(rng: random.Random) -> Iterator[Life]:
    """Some go alone, and some groups never get their last member."""
    for number in itertools.count():
        size, gib = rng.choice((1, 1, 2, 3, 4)), rng.choice((4, 8, 12, 20))
        annotations = sized(gib)
        if size > 1:
            annotations |= {groups.NAME: f"job-{number}", groups.SIZE: str(size + (rng.random() < 0.1))}
        life = rng.uniform(5, 25), rng.uniform(2, 8), rng.choice(_ENDINGS)
        for member in range(size):
            yield Life(pod(f"job-{number}-{member}", TRAINING, dict(annotations), HAND_MADE), *life)


def of_rivals(rng: random.Random) -> Iterator[Life]:
    """One team fills the node, and the other asks for more than the first can spare. Then they trade places.

    Elsewhere guarantees are seldom tested: the namespaces with none are reclaimed first, and a pod of higher
    priority in the victim's own team explains any eviction. These pods have one priority, and those of one
    contest end together, so only the guarantee stops the evictions.
    """
    for number in itertools.count():
        contest, place = divmod(number, _PODS_PER_CONTEST)
        team = RIVALS[(contest + (place >= _PODS_PER_CONTEST / 2)) % 2]
        seconds = (_PODS_PER_CONTEST - place) / RIVALS_PODS_PER_SECOND
        body = pod(f"rival-{number}", team, sized(rng.choice((5, 7))), CONTESTED)
        yield Life(body, seconds, seconds, rng.choice(_ENDINGS))


def replicated(rng: random.Random) -> Iterator[Json]:
    """Templates. They are small, so that there is often somewhere to move them to."""
    for number in itertools.count():
        annotations = sized(rng.choice((1, 2, 4)))
        if number % 4 == 3:
            annotations[moves.DO_NOT_DISRUPT] = "true"
        body = pod(f"service-{number}", rng.choice(NAMESPACES[:2]), annotations, HAND_MADE)
        if number % 4 == 2:
            body["spec"]["priorityClassName"] = "high"
        yield body


def for_the_real_node(rng: random.Random) -> Iterator[Life]:
    for number in itertools.count():
        # Whole-GPU pods need no extender, so after an outage they would have every GPU if they were many.
        whole, ending = number % 5 == 4, rng.choice(_ENDINGS)
        seconds = rng.uniform(1, 6) if whole else rng.choice((2, 4, 8, 16, 30))
        body = pod(f"real-{number}", rng.choice(NAMESPACES), {} if whole else _request(rng), REAL)
        [container] = body["spec"]["containers"]
        if whole:
            container["resources"] = {"limits": {"nvidia.com/gpu": "1"}}
        if ending == "finished":
            body["spec"]["restartPolicy"] = "Never"
            container |= _container("app", round(seconds))
        yield Life(body, rng.uniform(20, 60), seconds, ending)


def with_ceilings(rng: random.Random) -> Iterator[Life]:
    """For the real node, so that its faults soon have something to hit. No quota keeps these waiting."""
    for number in itertools.count():
        body = pod(f"capped-{number}", "default", sized(1) | _capped(rng), REAL)
        yield Life(body, 60, rng.uniform(60, 120), rng.choice(("deleted", "forced")))


def _container(name: str, seconds: int = 86400) -> Json:
    """It lives on if it gets no GPU, so that only the enforcer can put that right."""
    script = f"trap 'exit 0' TERM; gpu alloc --hold 256 & sleep {seconds} & wait $!"
    return {"name": name, "image": WORKLOAD_IMAGE, "command": ["sh", "-c", script]}


def _request(rng: random.Random) -> dict[str, str]:
    annotations = {"gpu-fraction": rng.choice(_PORTIONS)} if rng.random() < 0.5 else _sized(rng, "app")
    if rng.random() < 0.2:
        annotations["nvidia.com/container.app.gpu-compute.mode"] = "sm-sharing"
        if rng.random() < 0.5:
            annotations |= _capped(rng)
    return annotations


def _capped(rng: random.Random) -> dict[str, str]:
    key = "nvidia.com/container.app.gpu-compute"
    return {f"{key}.mode": "sm-sharing", f"{key}.max-allowed": rng.choice(("0.2", "0.333", "0.5", "0.75"))}


def _sized(rng: random.Random, container: str) -> dict[str, str]:
    key, mib = f"nvidia.com/container.{container}.gpu-memory", rng.choice(_SIZES_MIB)
    return {f"{key}.request": f"{mib}Mi", f"{key}.limit": f"{mib * rng.choice((1, 1, 1, 2))}Mi"}
