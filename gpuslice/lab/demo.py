"""The demo's steps: the example manifests, on a cluster from the lab. Every line it reports is observed."""

from typing import Protocol

import msgspec

from gpuslice.core.request import keys
from gpuslice.core.request.assignment import read_slices
from gpuslice.kube.records import Node, Pod
from gpuslice.lab.api import Json
from gpuslice.lab.cluster import Lab
from gpuslice.lab.controlplane.services import MANIFESTS
from gpuslice.lab.errors import LabError
from gpuslice.lab.node import missing_prerequisite
from gpuslice.lab.waiting import wait_for

EXAMPLES = MANIFESTS / "examples"
_GPUS_MIB = (40960, 40960)
_WORKERS = ("worker-0", "worker-1")
_PODS = "/api/v1/namespaces/default/pods"


class Screen(Protocol):
    def heading(self, title: str) -> None: ...
    def say(self, text: str, style: str = "") -> None: ...
    def draw(self, node: Node, pods: list[Pod]) -> None: ...


class Demo:
    def __init__(self, lab: Lab, screen: Screen) -> None:
        self.left_out = missing_prerequisite()  # why no container can run
        self._lab = lab
        self._screen = screen

    def run(self) -> None:
        self._start()
        self._packing()
        self._compute_modes()
        self._waiting()
        self._bad_request()
        self._limit()
        self._resize()
        self._group()
        self._lab.check()

    def _start(self) -> None:
        lab = self._lab
        lab.install_crd()
        real = "etcd, kube-apiserver, kube-scheduler, and gpuslice's extender and webhook"
        if self.left_out:
            self._node = lab.add_node("gpu-node", _GPUS_MIB).path
            stand_in = "the node and its two 40Gi GPUs"
        else:
            node = lab.start_real_node(_GPUS_MIB)
            node.start_enforcer(wait=False)
            self._node = node.path
            real += ";\n            the kubelet, containerd, the containers, and gpuslice's enforcer"
            stand_in = "NVIDIA's driver and runtime, MPS, and two 40Gi GPUs"
        lab.start_scheduler(lab.start_extender(webhook=True))
        self._screen.say(f"Real:     {real}")
        self._screen.say(f"Stand-in: {stand_in}")
        if self.left_out:
            self._screen.say(
                f"Left out: running containers and enforcing their limits, because {self.left_out}"
            )

    def _packing(self) -> None:
        self._screen.heading("Pods are packed onto GPUs")
        self._apply("slices.yaml", 'gpu-fraction: "0.25", a request of 10Gi, and gpu-memory: "8192"')
        self._await_placed("notebook", "inference", "embeddings")

    def _compute_modes(self) -> None:
        self._screen.heading("Two compute modes are kept apart")
        self._apply(
            "sm-sharing.yaml", "two pods of 12Gi; one would fit on the first GPU, but in another mode"
        )
        self._await_placed("speech", "vision")

    def _waiting(self) -> None:
        self._screen.heading("A pod waits, says why, and starts when a neighbour ends")
        self._apply("half.yaml", 'gpu-fraction: "0.5"')
        self._explain_waiting("fine-tune", "no-room")
        self._delete("notebook", "frees 10Gi")
        self._await_placed("fine-tune")

    def _bad_request(self) -> None:
        self._screen.heading("A bad request is refused on apply")
        self._screen.say("$ kubectl apply -f bad-request.yaml", "dim")
        result = self._lab.kubectl("apply", "-f", EXAMPLES / "bad-request.yaml", check=False)
        if result.returncode == 0:
            raise LabError("the webhook accepted a bad request")
        self._screen.say(result.stderr.rpartition("denied the request: ")[2].strip(), "red")

    def _limit(self) -> None:
        self._screen.heading("A container cannot exceed its limit, and its neighbour carries on")
        if self.left_out:
            self._screen.say(f"Left out, because {self.left_out}.")
            return
        self._apply("past-its-limit.yaml", "a request of 2Gi; it allocates 1Gi, 1Gi and 512Mi")
        self._await_placed("greedy")
        if self._gpus_of("greedy") != self._gpus_of("inference"):
            raise LabError("greedy and inference were expected to share a GPU")

        def log() -> list[str] | None:
            lines = self._lab.kubectl("logs", "greedy").stdout.splitlines()
            return lines if len(lines) == 3 else None

        self._screen.say("$ kubectl logs greedy", "dim")
        for line in wait_for(log, "greedy to allocate"):
            self._screen.say(line, "red" if "refused" in line else "")
        self._allocate("inference", 1024, "on the same GPU, within its own 10Gi")

    def _resize(self) -> None:
        self._screen.heading("A running pod's slice grows, with no restart")
        if not self.left_out:
            self._allocate("inference", 8192, "it holds 8Gi of its 10Gi")
        self._delete("fine-tune", "frees 20Gi")
        self._screen.say(
            f"$ kubectl annotate pod inference {keys.RESIZE}=20Gi   # or: gpuslice resize inference 20Gi",
            "dim",
        )
        self._lab.kubectl("annotate", "pod", "inference", f"{keys.RESIZE}=20Gi")

        def has_grown() -> bool:
            annotations = self._pod("inference")["metadata"]["annotations"]
            is_granted = annotations[keys.CONTAINER_REQUEST.format("app")] == "20Gi"
            is_confirmed = keys.RESIZING_FROM.format("app") not in annotations
            return is_granted and (is_confirmed or bool(self.left_out))

        wait_for(has_grown, "inference to grow", 60)
        self._draw()
        if self.left_out:
            self._screen.say(
                "The room is granted. The resize stays in progress, with no enforcer to apply it."
            )
        else:
            self._allocate("inference", 8192, "the same container, with its new limit")

    def _group(self) -> None:
        self._screen.heading("A group starts together or not at all")
        self._apply("group.yaml", "two workers of 8Gi; there is room for one")
        for worker in _WORKERS:
            self._explain_waiting(worker, "group-no-room")
        self._delete("embeddings", "frees 8Gi")
        self._await_placed(*_WORKERS)

    def _apply(self, example: str, remark: str) -> None:
        self._screen.say(f"$ kubectl apply -f {example}   # {remark}", "dim")
        self._lab.kubectl("apply", "-f", EXAMPLES / example)

    def _delete(self, name: str, remark: str) -> None:
        self._screen.say(f"$ kubectl delete pod {name}   # {remark}", "dim")
        self._lab.api.delete(f"{_PODS}/{name}", 0 if self.left_out else None)

    def _allocate(self, name: str, mib: int, remark: str) -> None:
        self._screen.say(f"$ kubectl exec {name} -- gpu alloc {mib}   # {remark}", "dim")
        result = self._lab.kubectl("exec", name, "--", "gpu", "alloc", str(mib), check=False)
        if not result.stdout:
            raise LabError(f"{name} did not answer: {result.stderr.strip()}")
        self._screen.say(result.stdout.strip(), "red" if result.returncode else "green")

    def _explain_waiting(self, name: str, cause: str) -> None:
        def reason() -> str | None:
            messages = (each.get("message", "") for each in self._pod(name)["status"].get("conditions", ()))
            return next((message for message in messages if f"[{cause}]" in message), None)

        message = wait_for(reason, f"{name} to wait with the cause {cause}")
        self._screen.say(
            f"{name} is Pending: {message.partition(' no new claims')[0].partition(' preemption:')[0]}"
        )

    def _await_placed(self, *names: str) -> None:
        def is_placed(name: str) -> bool:
            pod = self._pod(name)
            return bool(pod["spec"].get("nodeName")) if self.left_out else pod["status"]["phase"] == "Running"

        wait_for(lambda: all(map(is_placed, names)), f"{', '.join(names)} to start", 60)
        self._draw()

    def _draw(self) -> None:
        node = msgspec.convert(self._lab.api.get(self._node), Node)
        pods = sorted(self._lab.api.items(_PODS), key=lambda pod: pod["metadata"]["creationTimestamp"])
        self._screen.draw(node, msgspec.convert(pods, list[Pod]))

    def _pod(self, name: str) -> Json:
        return self._lab.api.get(f"{_PODS}/{name}")

    def _gpus_of(self, name: str) -> tuple[str, ...]:
        slices = read_slices(self._pod(name)["metadata"]["annotations"], "app")
        return slices.gpus if slices else ()
