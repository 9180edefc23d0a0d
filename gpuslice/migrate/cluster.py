"""Lists what a live cluster has, as if it were files. It only reads."""

import re
from collections.abc import Iterator
from urllib.parse import quote

from gpuslice.files.documents import BadDocument, read_documents
from gpuslice.kube.api import Api, ApiError
from gpuslice.lint.inputs import Manifest
from gpuslice.migrate.notes import Note, Subject

_WORKLOADS = {
    "apps/v1": ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"),
    "batch/v1": ("CronJob", "Job"),
    "v1": ("ReplicationController", "Pod", "ResourceQuota"),
}
_LISTED = {(version, kind) for version, kinds in _WORKLOADS.items() for kind in kinds}
_ABOUT_GPUS = re.compile(rb"gpu|vcuda")
_RESERVATIONS = ("kai-resource-reservation", "runai-reservation")


class Cluster:
    def __init__(self, api: Api) -> None:
        self._api = api
        self.notes: list[Note] = []

    async def settings(self) -> list[Manifest]:
        """The nodes, the device plugins, and the ConfigMaps beside those."""
        nodes = await self._list("v1", "Node")
        plugins = [each for each in await self._list("apps/v1", "DaemonSet") if "plugin" in each.title]
        for namespace in sorted({each.at("metadata", "namespace") for each in plugins}):
            plugins += await self._list("v1", "ConfigMap", namespace)
        return nodes + plugins

    async def workloads(self, namespace: str | None) -> list[Manifest]:
        """Each workload once: a Deployment stands for its ReplicaSets and pods."""
        found: list[Manifest] = []
        for version, kinds in _WORKLOADS.items():
            for kind in kinds:
                found += filter(_is_to_move, await self._list(version, kind, namespace))
        return [*once_each(found), *await self._list("scheduling.run.ai/v2", "Queue")]

    async def _list(self, version: str, kind: str, namespace: str | None = None) -> list[Manifest]:
        """Only the objects that mention GPUs are built, since a cluster has many others."""
        root = "/api/v1" if version == "v1" else f"/apis/{version}"
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        plural, found = f"{kind.lower()}s", list[Manifest]()
        try:
            async for page in self._api.pages(f"{root}{scope}/{plural}", {}):
                for data in map(bytes, page.items or ()):
                    if kind == "Node" or _ABOUT_GPUS.search(data):
                        found += (Manifest("", document, version, kind) for document in read_documents(data))
        except BadDocument as error:
            self.notes.append(Note(Subject(), f"one of the {plural} cannot be read: {error.problem}", True))
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            if error.status == 403 and kind != "Queue":  # which is refused even where KAI is not installed
                where = f" in {namespace}" if namespace else ""
                message = (
                    f"you may not list {plural}{where}, so the report may be wrong. Ask an admin to run it"
                )
                self.notes.append(Note(Subject(), message, blocks=True))
        return found


def once_each(manifests: list[Manifest]) -> Iterator[Manifest]:
    """An operator's pods are alike, so one stands for all. Its Deployments and Jobs may differ."""
    owners_of_pods = set()
    for manifest in manifests:
        owner = controller_of(manifest)
        if owner and owner[:2] in _LISTED:
            continue
        if manifest.kind == "Pod":
            if owner and owner in owners_of_pods:
                continue
            owners_of_pods.add(owner)
            manifest.mapping("spec").pop("nodeName", None)  # the scheduler wrote it
        yield manifest


def controller_of(manifest: Manifest) -> tuple[str, str, str, str] | None:
    """Its version, kind, name and UID."""
    owners = manifest.at("metadata", "ownerReferences")
    for owner in owners if isinstance(owners, list) else ():
        if isinstance(owner, dict) and owner.get("controller"):
            version, kind, name, uid = (str(owner.get(key)) for key in ("apiVersion", "kind", "name", "uid"))
            return version, kind, name, uid
    return None


def _is_to_move(manifest: Manifest) -> bool:
    conditions = manifest.at("status", "conditions") or ()
    has_ended = manifest.at("status", "phase") in ("Succeeded", "Failed") or any(
        each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions
    )
    is_ours = manifest.at("metadata", "labels", "app.kubernetes.io/name") == "gpuslice"
    return not (has_ended or is_ours or manifest.at("metadata", "namespace") in _RESERVATIONS)
