"""A throwaway Kubernetes cluster made of real programs. `docs/lab.md` is its manual."""

import contextlib
import shutil
import signal
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from subprocess import CompletedProcess
from typing import Self

from gpuslice.lab import checker
from gpuslice.lab.controlplane import sweep
from gpuslice.lab.controlplane.credentials import EXTENDER
from gpuslice.lab.controlplane.handmade_nodes import LEASES, HandMadeNodes
from gpuslice.lab.controlplane.plane import (
    CONTROLLERS,
    ETCD_SOCKET,
    NAMESPACE,
    CachingControlPlane,
    ControlPlane,
    Write,
)
from gpuslice.lab.controlplane.services import (
    Extender,
    Scheduler,
    add_webhook,
    admission,
    manifest,
    remove_webhook,
)
from gpuslice.lab.controlplane.snapshot import Snapshot
from gpuslice.lab.errors import ApiError, InvariantError, LabError
from gpuslice.lab.node import missing_prerequisite
from gpuslice.lab.node.real import Controllers, Injection, RealNode
from gpuslice.lab.processes.commands import run
from gpuslice.lab.processes.workspace import Workspace
from gpuslice.lab.programs.debian import ContainerdVersion
from gpuslice.lab.proxies.api_server import Proxy
from gpuslice.lab.standin.driver.model import Backend
from gpuslice.lab.standin.platforms import PLATFORMS
from gpuslice.lab.waiting import wait_for

API_SERVICE = "/api/v1/namespaces/default/services/kubernetes"
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
POLICY_GROUP = "/apis/gpuslice.dev/v1alpha1"


class Cluster(contextlib.ExitStack):
    """Entering starts the control plane. Leaving removes everything that was started in it."""

    def __enter__(self) -> Self:
        try:
            self.enter_context(_sigterm_interrupts())
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def kubectl(self, *args: str | Path, input: str = "", check: bool = True) -> CompletedProcess[str]:
        options = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.dir / 'kubectl'}"]
        return run(self.plane.programs / "kubectl", *options, *args, input=input, check=check)

    def check(self) -> None:
        """Raise InvariantError with everything that is wrong, if anything is."""
        nodes, pods = self.api.items("/api/v1/nodes"), self.api.items("/api/v1/pods")
        violations = checker.placement_violations(nodes, pods)
        for real in self._real_nodes():
            violations += checker.enforcement_violations(real.driver.containers(), real.driver.gpus(), pods)
            violations += checker.sharing_violations(real.driver.containers())
        if violations:
            raise InvariantError(violations)

    def _start_control_plane(self, kind: type[ControlPlane], *, controllers: bool) -> None:
        self.workspace = self.enter_context(contextlib.closing(Workspace()))
        self.plane = kind(self.workspace)
        self.dir, self.kubeconfig, self.api = self.workspace.dir, self.plane.kubeconfig, self.plane.api
        self.callback(self.api.close)
        self.plane.start(controllers=controllers)

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _real_nodes(self) -> Sequence[RealNode]: ...


class Lab(Cluster):
    def __init__(self, *, controllers: bool = True, watch_cache: bool = False) -> None:
        super().__init__()
        self._kind = CachingControlPlane if watch_cache else ControlPlane
        self._controllers = controllers
        self._proxies: list[Proxy] = []
        self._real: RealNode | None = None
        self._webhook: Extender | None = None  # the one that the API server calls

    def kubeconfig_of(self, service_account: str, namespace: str = NAMESPACE, *, pod: str = "") -> Path:
        """Credentials with only the rights that RBAC gives an existing service account.

        With `pod`, the token names that pod and its node, as the one that a kubelet mounts does.
        """
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}} if pod else {}
        token = self.api.create(path, {"spec": {"expirationSeconds": 86400, **bound}})["status"]["token"]
        return self.plane.credentials.kubeconfig(service_account, self.plane.port, token)

    def install_crd(self) -> None:
        crd = manifest("sharingpolicy-crd.yaml")
        if not self.api.find(f"{CRDS}/{crd['metadata']['name']}"):
            self.api.create(CRDS, crd)
        spec = crd["spec"]
        path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}"

        def is_served() -> object:
            with contextlib.suppress(ApiError):  # a watch cache answers 429 until it is filled
                return self.api.get(path) and self.api.get(f"{path}/{spec['names']['plural']}")
            return None

        wait_for(is_served, "SharingPolicy to be served")

    def start_extender(
        self, *, webhook: bool = False, args: Sequence[str] = (), kubeconfig: Path | None = None
    ) -> Extender:
        """With `webhook`, admission goes to it. That lasts while it is stopped, as it would in an outage."""
        certificate, key = self.plane.credentials.certificate, self.plane.credentials.key
        tls = [f"--tls-cert={certificate}", f"--tls-key={key}"] if webhook else []
        extender = Extender(self.plane, [*tls, *args], kubeconfig, webhook=webhook).start()
        if webhook:
            remove_webhook(self.plane)
            add_webhook(self.plane, certificate.read_bytes(), f"https://127.0.0.1:{extender.webhook_port}")
            self._webhook = extender
            wait_for(lambda: admission(self.plane) in ("prepared", "refused"), "the webhook to be called")
        return extender

    def start_scheduler(self, extender: Extender | None, *, node_cache_capable: bool = True) -> Scheduler:
        return Scheduler(self.plane, extender, nodeCacheCapable=node_cache_capable).start()

    def start_proxy(self, user: str = EXTENDER) -> Proxy:
        self._proxies.append(Proxy(self.plane, user))
        return self._proxies[-1]

    def start_real_node(
        self,
        gpus: Sequence[int] = (16384, 16384),
        *,
        backend: Backend = "misc",
        containerd: ContainerdVersion | None = None,
        injection: Injection = "variable",
        reserved_mib: int = 0,
        dedicated: bool = True,
        platform: str | None = None,
        controllers: Controllers = "runc",
    ) -> RealNode:
        """Start a node that runs containers, with stand-in GPUs of these sizes in MiB."""
        if platform and platform not in PLATFORMS:
            raise LabError(f"the lab has no platform {platform!r}; it has {', '.join(PLATFORMS)}")
        containerd = containerd or (PLATFORMS[platform].containerd if platform else "1.7")
        if reason := missing_prerequisite(containerd):
            raise LabError(reason)
        if self.real_node:
            raise LabError("a lab has one real node at a time; stop the one that is running")
        self._real = RealNode(self.plane)
        try:
            self._real.start(
                gpus,
                backend=backend,
                containerd=containerd,
                platform=platform or {"variable": "default-runtime", "cdi": "cdi"}[injection],
                controllers=controllers,
                reserved_mib=reserved_mib,
                dedicated=dedicated,
            )
        except Exception:
            self._real.stop()
            raise
        return self._real

    @property
    def real_node(self) -> RealNode | None:
        return self._real if self._real and self._real.running else None

    def writes(self, user: str = EXTENDER) -> list[Write]:
        """What a user has tried to write since the last reset, in order."""
        return self.plane.writes(user)

    def reset(self) -> None:
        """Empty the cluster. Namespaces, the CRD, running programs and the real node stay."""
        sweep.remove_workloads(self.api)
        self._hand_made.remove_all()
        others = ""
        if real := self.real_node:
            real.reset()
            others = f"?fieldSelector=metadata.name!={real.name}"
        self.api.delete("/api/v1/nodes" + others)
        if not any(isinstance(process, Extender) and process.running for process in self.workspace.processes):
            self.api.delete(LEASES + others)  # or the next extender would wait out a dead leader's term
        sweep.clear(self.api, "/api/v1", "events")
        self.plane.forget_writes()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """At the end of the block, remove every program, proxy and real node that was added inside it."""
        processes, proxies = len(self.workspace.processes), len(self._proxies)
        real = self._real
        try:
            yield
        finally:
            if self._real and self._real is not real:
                self._real.stop()
            while len(self.workspace.processes) > processes:
                process = self.workspace.processes.pop()
                process.kill()
                if process is self._webhook:
                    remove_webhook(self.plane)
            self._stop_proxies(keep=proxies)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """For a lab made with no controllers. They run in the block, and what it stores is then undone."""
        # It comes just after the API server is ready. If that were undone, its address would count as leaked.
        wait_for(lambda: self.api.find(API_SERVICE), "the API server's own Service")
        snapshot = Snapshot(self.dir / ETCD_SOCKET)
        try:
            with self.scope():
                self.plane.start_controllers(CONTROLLERS)
                yield
        finally:
            self._hand_made.remove_all()
            snapshot.restore()
            wait_for(lambda: admission(self.plane) == "untouched", "the API server to forget its webhooks")
            wait_for(lambda: not self.api.find(POLICY_GROUP), "the API server to forget SharingPolicy")
            shutil.rmtree(self.dir / "kubectl", ignore_errors=True)  # it has cached what was served
            self.plane.forget_writes()

    def _start(self) -> None:
        self._start_control_plane(self._kind, controllers=self._controllers)
        self.callback(self._stop_proxies)
        self._hand_made = self.enter_context(contextlib.closing(HandMadeNodes(self.api)))
        self.add_node = self._hand_made.add

    def _real_nodes(self) -> list[RealNode]:
        return [self.real_node] if self.real_node else []

    def _stop_proxies(self, keep: int = 0) -> None:
        while len(self._proxies) > keep:
            self._proxies.pop().stop()


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that the lab is gone by the time its owner is."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
