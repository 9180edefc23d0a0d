"""The options of the `gpuslice-enforcer` command."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gpuslice.kube.service import Address, address_option
from gpuslice_enforcer.controllers.audit import Evictor
from gpuslice_enforcer.host import mps
from gpuslice_enforcer.nri.routes import Injection


def _node_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", text):
        raise typer.BadParameter(f"{text!r} is not a node's name. Use the one that `kubectl get nodes` shows")
    return text


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", text):
        raise typer.BadParameter(f"{text!r} is not a namespace's name. KAI's is kai-resource-reservation")
    return text


def _absolute_path(text: str) -> Path:
    if not text.startswith("/"):
        raise typer.BadParameter(f"{text!r} is not an absolute path. GKE's is /home/kubernetes/bin/nvidia")
    return Path(text)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Give sliced containers their GPUs and memory limits, and report this node's GPUs."""

    node: Annotated[str, Option(parser=_node_name, metavar="NAME", help="The node that this runs on.")]
    kubeconfig: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Default: the pod's service account.")
    ] = None
    namespace: Annotated[str, Option(help="Where the node's Lease is kept.")] = "gpuslice"
    nri_socket: Annotated[Path, Option(help="The runtime's NRI socket.")] = Path("/var/run/nri/nri.sock")
    listen: Annotated[Address | None, address_option("Serve probes and metrics.")] = None
    inject: Annotated[
        Injection, Option(help="How containers get their GPUs. auto picks what the node allows.")
    ] = Injection.AUTO
    runtime_class: Annotated[
        str | None, Option(metavar="NAME", help="The runtime class that slices get. Empty for none.")
    ] = None
    driver_directory: Annotated[
        Path | None,
        Option(
            parser=_absolute_path,
            metavar="PATH",
            help="The driver's directory on a node with no container toolkit, as on GKE.",
        ),
    ] = None
    cdi_directory: Annotated[
        list[Path] | None,
        Option(help="Where CDI specs are. May be repeated. Default: /etc/cdi, /var/run/cdi."),
    ] = None
    mps_directory: Annotated[Path, Option(help="The MPS daemon's pipe directory.")] = mps.DEFAULT_DIRECTORY
    kubelet_socket: Annotated[Path, Option(help="The kubelet's pod-resources socket.")] = Path(
        "/var/lib/kubelet/pod-resources/kubelet.sock"
    )
    interval: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="How often GPUs, use and limits are read.")
    ] = 5
    lease_seconds: Annotated[int, Option(min=4, help="How long the inventory counts without renewal.")] = 40
    xid_seconds: Annotated[
        int, Option(min=1, help="How long a GPU stays closed after a fatal Xid, at the least.")
    ] = 300
    holder_namespace: Annotated[
        str | None,
        Option(
            parser=_namespace,
            metavar="NAME",
            help="Also share a GPU while a pod of this namespace holds it for another scheduler.",
        ),
    ] = None
    ready_condition: Annotated[
        bool, Option("--ready-condition", help="Keep the node condition that KAI looks for.")
    ] = False
    inventory_only: Annotated[
        bool, Option("--inventory-only", help="Only report GPUs, beside NVIDIA's gpu-fractioning operator.")
    ] = False
    evictor: Annotated[
        Evictor, Option(help="Who evicts a pod that exceeds its limit, if the policy asks for that.")
    ] = Evictor.ENFORCER

    def __post_init__(self) -> None:
        if self.interval * 2 > self.lease_seconds:
            raise typer.BadParameter(
                "--interval may be at most half of --lease-seconds, or the Lease would lapse"
            )
        if self.inventory_only and (self.ready_condition or self.holder_namespace):
            raise typer.BadParameter(
                "--inventory-only leaves slices and the node condition to NVIDIA's operator. "
                "Drop it, or --ready-condition and --holder-namespace"
            )
