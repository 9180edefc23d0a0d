"""The extender, its webhook configuration, and a stock kube-scheduler that calls it."""

import base64
import importlib.resources
import ssl
import sys
from pathlib import Path
from typing import Literal

import yaml

from gpuslice.lab.api import Json, answers, fetch
from gpuslice.lab.controlplane.credentials import EXTENDER
from gpuslice.lab.controlplane.plane import NAMESPACE, ControlPlane
from gpuslice.lab.errors import ApiError
from gpuslice.lab.processes.workspace import Command, Process
from gpuslice.lab.waiting import wait_for

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
CONFIGURATION = f"{WEBHOOKS}/gpuslice"
RUNTIME_CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
MANIFESTS = Path(str(importlib.resources.files("gpuslice") / "manifests")).resolve()


def manifest(name: str | Path) -> Json:
    """A YAML file. A bare name is one of gpuslice's manifests."""
    document: Json = yaml.load((MANIFESTS / name).read_text(), yaml.CSafeLoader)
    return document


def ensure_runtime_class(plane: ControlPlane) -> None:
    if not plane.api.find(f"{RUNTIME_CLASSES}/nvidia"):
        plane.api.create(RUNTIME_CLASSES, {"metadata": {"name": "nvidia"}, "handler": "nvidia"})


def admission(plane: ControlPlane) -> Literal["prepared", "refused", "untouched", "unknown"]:
    """What becomes of a pod with a request, in a dry run. It shows whether the webhook is called."""
    pod = {
        "metadata": {"generateName": "probe-", "annotations": {"gpu-memory": "1024"}},
        "spec": {"containers": [{"name": "main", "image": "probe"}]},
    }
    try:
        admitted = plane.api.create("/api/v1/namespaces/default/pods?dryRun=All", pod)
    except ApiError as error:
        return "refused" if "webhook" in error.message else "unknown"
    return "prepared" if admitted["spec"]["containers"][0]["resources"] else "untouched"


def add_webhook(plane: ControlPlane, authority: bytes, url: str = "") -> None:
    """With no `url`, the API server calls the extender's Service."""
    ensure_runtime_class(plane)
    configuration = manifest("webhook.yaml")
    for client in (hook["clientConfig"] for hook in configuration["webhooks"]):
        client["caBundle"] = base64.b64encode(authority).decode()
        if url:
            client["url"] = url + client.pop("service")["path"]
    plane.api.create(WEBHOOKS, configuration)


def remove_webhook(plane: ControlPlane) -> None:
    if plane.api.find(CONFIGURATION):
        plane.api.delete(CONFIGURATION)
        wait_for(lambda: admission(plane) == "untouched", "the API server to stop calling the webhook")


class Extender(Process):
    program: Command = ("-m", "gpuslice_extender")

    def __init__(
        self,
        plane: ControlPlane,
        args: Command,
        kubeconfig: Path | None,
        *,
        webhook: bool,
        probe_port: int | None = None,
    ) -> None:
        self._plane = plane
        self.webhook = webhook
        port, self.webhook_port = plane.workspace.free_port(), plane.workspace.free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.probe_port = probe_port or port
        command: list[str | Path] = [sys.executable, *self.program]
        command += ["--kubeconfig", kubeconfig or plane.credentials.kubeconfig(EXTENDER, plane.port)]
        command += ["--namespace", NAMESPACE, "--listen", f"127.0.0.1:{port}"]
        if webhook:
            command += ["--webhook-listen", f"127.0.0.1:{self.webhook_port}"]
        super().__init__(plane.workspace, "extender", [*command, *args], ready=self.is_ready)

    def is_ready(self) -> bool:
        return answers(self.probe_port, "/readyz")

    def metrics(self) -> str:
        return fetch(self.probe_port, "/metrics", timeout=30)


class Scheduler(Process):
    def __init__(
        self, plane: ControlPlane, extender: Extender | None, election: Json | None = None, **entry: object
    ) -> None:
        """`entry` replaces fields of its entry for the extender."""
        config = manifest(f"scheduler-{'with' if extender and extender.webhook else 'without'}-webhook.yaml")
        config["leaderElection"] = {"leaderElect": bool(election), **(election or {})}
        config["clientConnection"] = {"kubeconfig": str(plane.kubeconfig), "qps": 5000, "burst": 5000}
        if extender:
            config["extenders"][-1] |= {"urlPrefix": extender.url, **entry}
        else:
            del config["extenders"]
        workspace, credentials = plane.workspace, plane.credentials
        port = workspace.free_port()
        command: list[str | Path] = [
            plane.programs / "kube-scheduler",
            f"--config={workspace.write(workspace.unique('scheduler') + '.json', config)}",
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            f"--tls-cert-file={credentials.certificate}",
            f"--tls-private-key-file={credentials.key}",
        ]
        tls = ssl.create_default_context(cafile=credentials.certificate)
        probe = "/readyz" if int(plane.api.get("/version")["minor"]) > 30 else "/healthz"
        super().__init__(workspace, "kube-scheduler", command, ready=lambda: answers(port, probe, tls))
