"""etcd, kube-apiserver and kube-controller-manager as plain processes on loopback."""

import json
from pathlib import Path
from typing import NamedTuple

from gpuslice.lab import conda
from gpuslice.lab.api import Api
from gpuslice.lab.controlplane.credentials import ADMIN, Credentials
from gpuslice.lab.errors import ApiError
from gpuslice.lab.processes.workspace import Process, Workspace
from gpuslice.lab.programs import debian

NAMESPACE = "gpuslice"

Options = dict[str, str | Path]  # of a program, without their dashes

# etcd asks for no credentials, so it listens in the private directory. The name must look like host:port.
ETCD_SOCKET = "etcd-clients:0"

# None of these judges nodes: a hand-made one has no kubelet to report that it is alive.
CONTROLLERS = (
    "clusterrole-aggregation,cronjob,daemonset,deployment,disruption,garbagecollector,job,namespace,"
    "persistentvolume-binder,pv-protection,pvc-protection,replicaset,replicationcontroller,resourcequota,"
    "serviceaccount,statefulset,ttl-after-finished"
)

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "users": [ADMIN, "system:apiserver"]},
        {"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]},
    ],
}


class Write(NamedTuple):
    """A write that was attempted, whether or not it succeeded. Parts that do not apply are empty."""

    verb: str
    resource: str
    subresource: str
    namespace: str
    name: str


class ControlPlane:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.programs = conda.kubernetes()
        self.credentials = Credentials(workspace)
        self.port = workspace.free_port()
        self.services_port = workspace.free_port()
        # A Go program with these dials Services through that port, and loopback directly.
        self.services_env = {"HTTPS_PROXY": f"http://127.0.0.1:{self.services_port}", "NO_PROXY": "localhost"}
        self.kubeconfig = self.credentials.kubeconfig(ADMIN, self.port)
        self.api = Api(self.port, self.credentials.certificate, self.credentials.tokens[ADMIN])
        self._audit_log = workspace.write("logs/audit.jsonl", "")
        self._audit_offset = 0
        self.etcd = self._etcd()
        self.api_server = self._api_server()

    def start(self, *, controllers: bool) -> None:
        self.etcd.start()
        self.api_server.start()
        self.api.create("/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
        if controllers:
            self._controller_manager().start()

    def start_controllers(self, *names: str) -> Process:
        """For a control plane that was started with none."""
        return self._controller_manager(controllers=",".join(names)).start()

    def writes(self, user: str) -> list[Write]:
        with self._audit_log.open("rb") as log:
            log.seek(self._audit_offset)
            events = [json.loads(line) for line in log if line.endswith(b"\n")]
        return [
            Write(event["verb"], *(event.get("objectRef", {}).get(part, "") for part in Write._fields[1:]))
            for event in events
            if event["user"].get("username") == user
        ]

    def forget_writes(self) -> None:
        self._audit_offset = self._audit_log.read_bytes().rfind(b"\n") + 1

    def _etcd(self) -> Process:
        clients, peers = f"unix://{ETCD_SOCKET}", "unix://etcd-peers:0"
        command: list[str | Path] = [
            self._etcd_program(),
            f"--data-dir={self.workspace.dir / 'etcd'}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
            # A lone member still waits out an election before it serves.
            "--heartbeat-interval=20",
            "--election-timeout=100",
        ]
        return Process(self.workspace, "etcd", command, ready=(self.workspace.dir / ETCD_SOCKET).exists)

    def _etcd_program(self) -> Path:
        return self.programs / "etcd"

    def _api_server(self) -> Process:
        credentials = self.credentials
        command: list[str | Path] = [
            self.programs / "kube-apiserver",
            f"--etcd-servers=unix://{ETCD_SOCKET}",
            f"--secure-port={self.port}",
            f"--token-auth-file={credentials.token_file}",
            "--service-account-issuer=https://gpuslice.test",
            f"--service-account-key-file={credentials.key}",
            f"--service-account-signing-key-file={credentials.key}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--allow-privileged",
            f"--kubelet-client-certificate={credentials.certificate}",
            f"--kubelet-client-key={credentials.key}",
            "--delete-collection-workers=8",
            f"--audit-policy-file={self.workspace.write('audit-policy.json', AUDIT_POLICY)}",
            f"--audit-log-path={self._audit_log}",
            *_flags(self._api_server_options()),
        ]
        env = self._api_server_env()
        return Process(self.workspace, "kube-apiserver", command, ready=self._serves, env=env)

    def _api_server_options(self) -> Options:
        """For a cluster on loopback, with no network for its pods."""
        return {
            "watch-cache": "false",  # the cache needs progress reports that etcd 3.4 does not send
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "tls-cert-file": self.credentials.certificate,
            "tls-private-key-file": self.credentials.key,
            "authorization-mode": "RBAC",
            "kubelet-preferred-address-types": "InternalDNS",
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
        }

    def _api_server_env(self) -> dict[str, str]:
        # It calls pods over plain HTTP. Through that port too, no pod's address is ever dialled.
        return {**self.services_env, "HTTP_PROXY": self.services_env["HTTPS_PROXY"]}

    def _serves(self) -> bool:
        try:
            return bool(self.api.get("/readyz") and self.api.get("/api/v1/namespaces/default"))
        except (OSError, ApiError):
            return False

    def _controller_manager(self, **options: str) -> Process:
        command: list[str | Path] = [
            self.programs / "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--flex-volume-plugin-dir={self.workspace.dir / 'flex-volumes'}",
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=1000",
            "--kube-api-burst=1000",
            *_flags(self._controller_options() | options),
        ]
        return Process(self.workspace, "kube-controller-manager", command)

    def _controller_options(self) -> Options:
        return {"controllers": CONTROLLERS}


class CachingControlPlane(ControlPlane):
    """With the watch cache, as clusters run. That takes Debian's etcd."""

    def _etcd_program(self) -> Path:
        return debian.etcd()

    def _api_server_options(self) -> Options:
        return super()._api_server_options() | {"watch-cache": "true"}


def _flags(options: Options) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]
