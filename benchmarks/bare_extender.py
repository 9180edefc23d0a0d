"""The baseline: an extender on the same libraries that only returns the first node and binds to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from aiohttp import web

from gpuslice.kube import service
from gpuslice.kube.api import connect
from gpuslice_extender.http import protocol


@dataclass
class Settings:
    """Answer kube-scheduler without a thought."""

    kubeconfig: Annotated[Path, typer.Option()]
    namespace: Annotated[str, typer.Option()]
    listen: Annotated[service.Address, service.address_option("For the verbs and for /readyz.")]


async def run(settings: Settings) -> None:
    async def filter_nodes(request: web.Request) -> web.Response:
        call = protocol.decode(await request.read(), protocol.FilterCall)
        return protocol.respond(call.reply(call.names(), call.names()[:1], {}))

    async def bind(request: web.Request) -> web.Response:
        call = protocol.decode(await request.read(), protocol.BindCall)
        binding = {"metadata": {"name": call.pod_name}, "target": {"kind": "Node", "name": call.node}}
        await api.call("POST", f"{call.pod.path}/binding", binding)
        return protocol.respond({"Error": ""})

    async def ready(_request: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/filter", filter_nodes), web.post("/bind", bind), web.get("/readyz", ready)])
    async with connect(settings.kubeconfig) as api, service.serving(app, settings.listen):
        await service.termination()


if __name__ == "__main__":
    service.command(Settings, run)()
