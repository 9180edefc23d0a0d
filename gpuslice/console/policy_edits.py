"""Reads, tries and saves the SharingPolicy with a user's own credentials, and overwrites nobody's edit."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
import yaml
from pydantic import ValidationError

from gpuslice.core.policy.fields import read_leniently
from gpuslice.core.policy.spec import GROUP, KIND, NAME, VERSION, Policy
from gpuslice.fleet.view import View
from gpuslice.kube.api import Api, ApiError, FieldError
from gpuslice.kube.crd import build_crd
from gpuslice.kube.policy import PATH
from gpuslice.kube.records.meta import Json

SCHEMA: Json = build_crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
_BLANK: Json = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": NAME}}
_TRIES = 3
# The labels, annotations and field managers that each tool leaves. Argo CD and Flux can also run Helm.
_MARKS = {
    "Argo CD": {"argocd.argoproj.io/tracking-id", "argocd.argoproj.io/instance", "argocd-controller"},
    "Flux": {"kustomize.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/name"},
    "Helm": {"meta.helm.sh/release-name"},
}


class Stored(View):
    spec: Json
    version: str  # changes with the spec, but not with the status that the extender writes
    owner: str | None  # the tool that would undo an edit


class Edit(View):
    spec: Json
    version: str  # of the policy that it was made to


class ToCommit(View):
    text: str
    is_values: bool  # for gpuslice's chart, and not a manifest


class Refused(Exception):
    """Fields are given as in `pools.0.name`, and the whole policy as an empty one."""

    def __init__(self, status: int, fields: Iterable[FieldError]) -> None:
        self.status, self.fields = status, list(fields)


async def read(api: Api) -> Stored:
    return _describe(await _fetch(api))


async def try_out(api: Api, edit: Edit, *, dry_run: bool) -> tuple[Policy, ToCommit]:
    """Raise Refused if it could not be saved. A `dry_run` on the API server takes the right to save."""
    stored = await _write(api, edit, dryRun="All") if dry_run else await _unchanged(api, edit)
    try:
        policy, _ = read_leniently(Policy, edit.spec)
    except ValidationError as error:  # the CRD refuses most mistakes, but cannot see all
        raise Refused(422, map(_from_the_model, error.errors())) from None
    return policy, _to_commit(stored, _without_defaults(edit.spec, SCHEMA))


async def save(api: Api, edit: Edit) -> Stored:
    if owner := (await read(api)).owner:
        raise Refused(
            403, [FieldError("", f"{owner} owns this policy, and would undo the edit. Commit it instead")]
        )
    await try_out(api, edit, dry_run=True)
    return _describe(await _write(api, edit))


async def _fetch(api: Api) -> Json:
    return await api.get(f"{PATH}/{NAME}", dict[str, Any]) or _BLANK


async def _unchanged(api: Api, edit: Edit) -> Json:
    if _describe(stored := await _fetch(api)).version != edit.version:
        raise Refused(409, [FieldError("", "Someone else has changed the policy")])
    return stored


async def _write(api: Api, edit: Edit, **options: str) -> Json:
    """The write names the resourceVersion that was compared, so no edit can slip in between."""
    params = {"fieldManager": "gpuslice-console", "fieldValidation": "Strict", **options}
    for _ in range(_TRIES):
        stored = await _unchanged(api, edit)
        method, path = ("POST", PATH) if stored is _BLANK else ("PUT", f"{PATH}/{NAME}")
        try:
            answer = await api.call(method, path, stored | {"spec": edit.spec}, params=params)
        except ApiError as error:
            if error.is_refusal:
                raise Refused(error.status or 400, _from_the_server(error)) from None
            if error.status != 409:
                raise
        else:
            return msgspec.json.decode(answer, type=dict[str, Any])
    raise ApiError(503, "the policy keeps changing. Try again")


def _describe(stored: Json) -> Stored:
    meta = stored["metadata"]
    managers = (each.get("manager") for each in meta.get("managedFields", ()))
    marks = {*meta.get("labels", ()), *meta.get("annotations", ()), *managers}
    owner = next((tool for tool, own in _MARKS.items() if own & marks), None)
    return Stored(stored.get("spec", {}), f"{meta.get('uid', '')}/{meta.get('generation', 0)}", owner)


def _to_commit(stored: Json, spec: Json) -> ToCommit:
    is_values = stored["metadata"].get("labels", {}).get("app.kubernetes.io/name") == "gpuslice"
    # With an empty `policy`, the chart would make none.
    document = (
        {"policy": spec or {"sharingMode": Policy().sharing_mode.value}}
        if is_values
        else _BLANK | {"spec": spec}
    )
    return ToCommit(yaml.safe_dump(document, sort_keys=False, allow_unicode=True), is_values)


def _without_defaults(value: Json, schema: Json) -> Json:
    """The API server writes the CRD's defaults into what it stores, and nobody wants to commit those."""
    kept = {}
    for key, child in value.items():
        own = schema["properties"].get(key, {})
        if "default" not in own:
            kept[key] = child
        elif "properties" in own and isinstance(child, dict):
            if rest := _without_defaults(child, own):
                kept[key] = rest
        elif child != own["default"]:
            kept[key] = child
    return kept


def _from_the_server(error: ApiError) -> list[FieldError]:
    def place(cause: FieldError) -> FieldError:
        path = re.sub(r"\[(.*?)\]", r".\1", cause.field).removeprefix("spec").lstrip(".")
        return FieldError(path, re.sub(r"spec\S* in body |Invalid value: \"object\": ", "", cause.message))

    # It adds one with the field "<nil>", to say that it stopped at the others.
    causes = [place(each) for each in error.causes if each.field.startswith("spec")]
    return causes or [FieldError("", error.message)]


def _from_the_model(problem: Any) -> FieldError:
    return FieldError(".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))
