"""Plays the owners of ReplicaSets, whose pods alone can be moved. Kubernetes' controllers do the rest."""

import random
import time
from collections.abc import Callable

from gpuslice.lab.api import Json, path_of
from gpuslice.lab.chaos import moves, pods
from gpuslice.lab.chaos.stage import SCATTERED_GPUS, Stage
from gpuslice.lab.chaos.states import is_running
from gpuslice.lab.chaos.workload import Workload

_PATIENCE_SECONDS = 40  # of a large pod. A fault can call its moves off, and it then gets no others


class ReplicaSets:
    def __init__(self, stage: Stage, workload: Workload) -> None:
        self._stage = stage
        self._workload = workload
        self._paths: dict[str, list[str]] = {}  # of each ReplicaSet and its budget

    def add(self, template: Json, replicas: int, may_lose: int) -> None:
        name, namespace = template["metadata"]["name"], template["metadata"]["namespace"]
        least, labels = replicas - may_lose, {"app": name}
        annotations = template["metadata"]["annotations"] | {moves.MIN_AVAILABLE: str(least)}
        template = template | {"metadata": {"labels": labels, "annotations": annotations}}
        specs: dict[str, Json] = {
            f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets": {"minAvailable": least},
            f"/apis/apps/v1/namespaces/{namespace}/replicasets": {"replicas": replicas, "template": template},
        }
        self._paths[name] = [f"{collection}/{name}" for collection in reversed(specs)]
        for collection, spec in specs.items():
            body = {"metadata": {"name": name}, "spec": spec | {"selector": {"matchLabels": labels}}}
            self._workload.create(body, collection)

    def remove_all(self) -> None:
        for name in list(self._paths):
            self._remove(name)

    def scatter(self, rng: random.Random, is_over: Callable[[], bool]) -> None:
        """Leave one replica on each GPU of a node, and then send pods that need an empty GPU.

        Elsewhere the GPUs are too full for moves to help often.
        """
        crew, unique = self._stage.crew, self._stage.lab.workspace.unique

        def make(name: str, gib: int) -> Json:
            body = pods.pod(unique(name), "default", pods.sized(gib), pods.SCATTERED)
            body["spec"]["priorityClassName"] = "urgent"  # so that the search for moves begins with them
            return body

        def wait_for(count: int, what: str, give_up_at: float = float("inf")) -> bool:
            def is_done() -> bool:
                there = sum(map(is_running, self._scattered()))
                return there == count or is_over() or time.monotonic() > give_up_at

            crew.until(is_done, what)
            return not is_over()

        gpus = len(SCATTERED_GPUS)
        while not is_over():
            spacers, replica = [make("spacer", 10) for _ in range(gpus)], make("scattered", 4)
            large = [make("large", 14) for _ in range(2)]
            for body in spacers:
                self._workload.create(body)
            if not wait_for(gpus, "a spacer on each GPU"):
                return
            self.add(replica, gpus, may_lose=rng.choice((1, 2)))
            if not wait_for(2 * gpus, "a replica beside each spacer"):
                return
            for body in large:
                self._workload.create(body)
            self._workload.discard(*map(path_of, spacers))
            if not wait_for(gpus + len(large), "moves", time.monotonic() + _PATIENCE_SECONDS):
                return
            self._workload.discard(*map(path_of, large))
            self._remove(replica["metadata"]["name"])
            wait_for(0, "the scattered pods to go")

    def _scattered(self) -> list[Json]:
        return [
            pod for pod in self._stage.history.pods() if pod["spec"].get("nodeSelector") == pods.SCATTERED
        ]

    def _remove(self, name: str) -> None:
        """Not during a move, whose hold would wait for 90 s for a replacement that never comes."""
        stage = self._stage

        def is_moving() -> bool:
            steps = moves.open_steps(stage.lab.api)
            return any(part["pod"][1].startswith(f"{name}-") for step in steps for part in step["parts"])

        stage.crew.until(lambda: not is_moving(), f"the moves of {name} to end")
        stage.history.moves.retired.add(name)
        self._workload.discard(*self._paths.pop(name))
