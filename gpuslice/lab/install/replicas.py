"""The pods of the extender's Deployment as processes, for tests that fail them one at a time."""

import contextlib
import random
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

from gpuslice.lab.cluster import Lab
from gpuslice.lab.controlplane.handmade_nodes import LEASES
from gpuslice.lab.controlplane.plane import NAMESPACE
from gpuslice.lab.controlplane.services import (
    Extender,
    Scheduler,
    add_webhook,
    admission,
    remove_webhook,
)
from gpuslice.lab.processes.workspace import Command, Process
from gpuslice.lab.proxies.link import Link
from gpuslice.lab.proxies.services import ServiceProxy
from gpuslice.lab.waiting import wait_for

SECRET = f"/api/v1/namespaces/{NAMESPACE}/secrets/gpuslice-tls"
LEADER_LEASE = f"{LEASES}/gpuslice-extender"
SCHEDULER_LEASE = f"{LEASES}/gpuslice-scheduler"
SELF_MANAGED = ("--tls-secret=gpuslice-tls", "--webhook-configuration=gpuslice")

# The chart's, which are shorter than kube-scheduler's own.
_SCHEDULER_TERMS = {"leaseDuration": "12s", "renewDeadline": "8s", "retryPeriod": "1s"}


class Replica(Extender):
    def __init__(self, lab: Lab, args: Command, kubeconfig: Path | None, *, linked: bool = False) -> None:
        """If `linked`, the other replicas reach this one through its `link`."""
        self.scheduler: Process | None = None
        probe_port, self.tls_port = lab.workspace.free_port(), lab.workspace.free_port()
        self.link = Link(lab.workspace.free_port(), self.tls_port) if linked else None
        addresses = [
            f"--probe-listen=127.0.0.1:{probe_port}",
            f"--tls-listen=127.0.0.1:{self.tls_port}",
            f"--advertise=[127.0.0.1]:{self.link.port if self.link else self.tls_port}",
        ]
        super().__init__(lab.plane, [*addresses, *args], kubeconfig, webhook=True, probe_port=probe_port)

    def leads(self) -> bool:
        return self.running and "\ngpuslice_extender_leader 1.0" in self.metrics()

    def start_scheduler(self, *, wait: bool = True, **extender: object) -> Process:
        """Add the pod's kube-scheduler. `extender` replaces fields of its entry for the extender."""
        lease = {"resourceNamespace": NAMESPACE, "resourceName": "gpuslice-scheduler"}
        self.scheduler = Scheduler(self._plane, self, lease | _SCHEDULER_TERMS, **extender)
        return self.scheduler.start(wait=wait)

    def signal_pod(self, number: signal.Signals) -> None:
        """As the kubelet does, to both containers at once."""
        for process in filter(None, (self, self.scheduler)):
            process.send_signal(number)


class Service(ServiceProxy):
    """Like kube-proxy, it gives each connection to an endpoint, and leaves it there."""

    def __init__(self, port: int) -> None:
        self.endpoints: list[Replica] = []
        self._callers: list[socket.socket] = []
        super().__init__(port, self._choose)

    def get_request(self) -> tuple[socket.socket, object]:
        caller, address = super().get_request()
        self._callers.append(caller)
        return caller, address

    def hang_up(self, *, wait: bool = True) -> None:
        """Wait until each caller has closed its end too. Its next call has to check a certificate."""
        for caller in list(self._callers):
            with contextlib.suppress(OSError):
                caller.shutdown(socket.SHUT_WR)
        if wait:
            wait_for(self.is_idle, "the API server to hang up")

    def is_idle(self) -> bool:
        return all(caller.fileno() < 0 for caller in self._callers)

    def _choose(self, _host: str, _port: int) -> int | None:
        endpoints = list(self.endpoints)
        return random.choice(endpoints).webhook_port if endpoints else None


class Deployment:
    """What the chart puts around the pods. `deployment` also takes it away again."""

    def __init__(self, lab: Lab, authority: bytes = b"") -> None:
        lab.api.create(SECRET.rpartition("/")[0], {"metadata": {"name": "gpuslice-tls"}})
        add_webhook(lab.plane, authority)
        self.service = Service(lab.plane.services_port)
        self._lab = lab
        self._replicas: list[Replica] = []

    def start(
        self, *kubeconfigs: Path | None, args: Command = SELF_MANAGED, linked: bool = False
    ) -> list[Replica]:
        """Start one replica for each kubeconfig, all at once. With None it has the lab's usual one."""
        started = [Replica(self._lab, args, each, linked=linked).start(wait=False) for each in kubeconfigs]
        self._replicas += started
        for replica in started:
            replica.wait_until_ready()
            self.service.endpoints.append(replica)
        wait_for(self.admits, "the API server to reach the webhook")
        return started

    def leader(self) -> Replica:
        return wait_for(lambda: next(filter(Replica.leads, self._replicas), None), "a replica to lead")

    def close(self) -> None:
        self.service.stop()
        for link in filter(None, (replica.link for replica in self._replicas)):
            link.stop()

    def admits(self) -> bool:
        return admission(self._lab.plane) == "prepared"


@contextlib.contextmanager
def deployment(lab: Lab, authority: bytes = b"") -> Iterator[Deployment]:
    """A Deployment that ends with the block, as its pods do."""
    made = Deployment(lab, authority)
    try:
        with lab.scope():
            yield made
    finally:
        made.close()
        for path in (SECRET, LEADER_LEASE, SCHEDULER_LEASE):
            lab.api.discard(path)
        remove_webhook(lab.plane)
