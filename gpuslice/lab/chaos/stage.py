"""The cluster that a run breaks: two replicas and their kube-schedulers, hand-made nodes and a real one."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuslice.lab.chaos import pods
from gpuslice.lab.chaos.clocks import Skew
from gpuslice.lab.chaos.containers import ContainerHistory
from gpuslice.lab.chaos.crew import Crew
from gpuslice.lab.chaos.history import PodHistory
from gpuslice.lab.chaos.rules import Rules
from gpuslice.lab.cluster import Lab
from gpuslice.lab.controlplane.credentials import ENFORCER
from gpuslice.lab.errors import InvariantError
from gpuslice.lab.install.replicas import Deployment, Replica
from gpuslice.lab.node.real import RealNode, Service
from gpuslice.lab.processes.workspace import Process
from gpuslice.lab.proxies.api_server import Proxy
from gpuslice.lab.standin.driver.model import Backend

# Each node has four GPUs of one size, in MiB. The driver's reserve makes portions round.
_HAND_MADE_NODES = (16384, 16384, 24576, 24576, 40960, 40960)
_RESERVED_MIB = 451
REAL_GPUS = (16384,) * 3
SCATTERED_GPUS = (16384,) * 4
_CONTESTED_GPUS = (16384,) * 4
_LEASE_SECONDS = 40  # an enforcer's


@dataclass
class RealPart:
    node: RealNode
    enforcer: Service
    history: ContainerHistory
    skew: Skew


class Stage:
    """Both services reach the API server through proxies. With no `backend` there is no real node."""

    def __init__(
        self, lab: Lab, crew: Crew, deployment: Deployment, backend: Backend | None, slack_seconds: float
    ) -> None:
        self.lab = lab
        self.crew = crew
        self.real: RealPart | None = None
        self.api_server_stays = threading.Lock()
        self.schedulers_stay = threading.Lock()
        self.extender_proxies = [lab.start_proxy(), lab.start_proxy()]
        self.proxies: list[Proxy] = list(self.extender_proxies)
        self.skews = [Skew(proxy.kubeconfig) for proxy in self.extender_proxies]
        self.hand_made_nodes: dict[str, int] = {}  # with the number of GPUs
        self._service = deployment.service
        self._down: set[Process] = set()  # on purpose
        self._supervising = threading.Lock()

        self._add_policy()
        for number, size in enumerate(_HAND_MADE_NODES):
            labels = pods.HAND_MADE | (pods.LARGE if size == max(_HAND_MADE_NODES) else {})
            self._add_node(f"node-{number}", [size] * 4, labels)
        self._add_node("scattered", SCATTERED_GPUS, pods.SCATTERED)
        self._add_node("contested", _CONTESTED_GPUS, pods.CONTESTED)
        self.lab.plane.start_controllers("replicaset", "disruption")
        real = self.crew.start(lambda: self._start_real_node(backend, slack_seconds)) if backend else None
        self.replicas = deployment.start(*(proxy.kubeconfig for proxy in self.extender_proxies), linked=True)
        self.schedulers = [replica.start_scheduler(wait=False) for replica in self.replicas]
        self.crew.until(lambda: real is None or self.real, "the real node")
        self.rules = Rules(self.lab.api.items("/api/v1/nodes"), pods.POLICY)
        self.history = PodHistory(self.rules)
        self.history.start_at_present(self.lab.api)
        self.crew.repeat(0.02, lambda: self.history.follow(self.lab.api))
        self.crew.repeat(0.5, self._supervise)

    def leader(self) -> Replica:
        return self.crew.until(lambda: next(filter(Replica.leads, self.replicas), None), "a replica to lead")

    @contextlib.contextmanager
    def down(self, process: Process) -> Iterator[None]:
        """The block may end or freeze a program. After it, the program is started again."""
        with self._supervising:
            self._down.add(process)
        if isinstance(process, Replica):
            self._service.endpoints.remove(process)
            self._service.hang_up(wait=False)
        yield
        if process not in self.schedulers:  # `_supervise` starts those, since they may exit again at once
            self.crew.until(process.start, f"{process.name} to be back")
        if isinstance(process, Replica):
            self._service.endpoints.append(process)
        self._down.remove(process)

    def surprises(self) -> Iterator[str]:
        """The services log a traceback only for what their authors did not foresee."""
        for process in self._services():
            _, found, rest = process.log.read_text(errors="replace").partition("Traceback")
            if found:
                yield f"{process.name} logged a traceback{rest[:3000]}"

    def _services(self) -> list[Process]:
        return [*self.replicas, *([self.real.enforcer] if self.real else [])]

    def _supervise(self) -> None:
        with self._supervising:
            for scheduler in set(self.schedulers) - self._down:
                scheduler.start(wait=False)  # it exits when it cannot renew its Lease
            if self.real and not self._down & {self.real.node.kubelet, self.real.node.containerd}:
                self.real.node.kubelet.start(wait=False)  # it exits if containerd goes while it starts
            for process in set(self._services()) - self._down:
                if not process.running:
                    raise InvariantError([f"{process.name} exited with status {process.returncode}"])

    def _add_node(self, name: str, gpus: Sequence[int], labels: dict[str, str]) -> None:
        self.hand_made_nodes[name] = len(gpus)
        self.lab.add_node(name, gpus, reserved_mib=_RESERVED_MIB, labels=labels, lease_seconds=_LEASE_SECONDS)

    def _add_policy(self) -> None:
        api = self.lab.api
        for namespace in (*pods.NAMESPACES, pods.TRAINING, *pods.RIVALS):
            api.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
        for name, fields in pods.PRIORITIES.items():
            api.create("/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": name}, **fields})
        self.lab.install_crd()
        policy = {"apiVersion": "gpuslice.dev/v1alpha1", "kind": "SharingPolicy", "spec": pods.POLICY}
        api.create("/apis/gpuslice.dev/v1alpha1/sharingpolicies", policy | {"metadata": {"name": "default"}})

    def _start_real_node(self, backend: Backend, slack_seconds: float) -> None:
        node = self.lab.start_real_node(
            REAL_GPUS, backend=backend, reserved_mib=_RESERVED_MIB, dedicated=False
        )
        self.lab.api.patch(node.path, {"metadata": {"labels": pods.REAL}})
        self.proxies.append(proxy := self.lab.start_proxy(ENFORCER))
        skew = Skew(proxy.kubeconfig)
        enforcer = node.start_enforcer(["--xid-seconds=3"], kubeconfig=proxy.kubeconfig, wait=False)
        node.start_device_plugin()
        enforcer.wait_until_ready()
        history = ContainerHistory(node.driver, slack_seconds)
        self.crew.repeat(0.5, history.look)
        self.real = RealPart(node, enforcer, history, skew)
