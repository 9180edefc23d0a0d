"""`gpuslice ui` and `gpuslice console`: their options."""

import contextlib
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gpuslice.cli import options
from gpuslice.cli.options import AllNamespaces, Context, InstallNamespace, Kubeconfig
from gpuslice.cli.report import Headers, prometheus_url
from gpuslice.cli.status import Narrowing

if TYPE_CHECKING:
    from gpuslice.console.past import Past
    from gpuslice.kube.api import Api

Prometheus = Annotated[
    str | None,
    Option(envvar="GPUSLICE_PROMETHEUS", parser=prometheus_url, metavar="URL", help="For plots of past use."),
]


def ui(
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help="On 127.0.0.1. Default: 8470, or any free port if that is taken."),
    ] = None,
    browser: Annotated[bool, Option("--open", help="Open the page in a browser.")] = False,
    allow_edits: Annotated[
        bool, Option("--allow-edits", help="Let the page, and so any user of this machine, write as you.")
    ] = False,
    prometheus: Prometheus = None,
    header: Headers = None,
    namespace: Narrowing = None,
    all_namespaces: AllNamespaces = False,
    install_namespace: InstallNamespace = options.INSTALL_NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Serve a live page of the fleet on loopback, until Ctrl-C. It is read-only unless you allow edits."""
    from gpuslice.console.live import Live
    from gpuslice.console.routes import Settings
    from gpuslice.console.server import listen, serve_locally
    from gpuslice.fleet.own_pods import fleet_or_own
    from gpuslice.fleet.survey import Choice
    from gpuslice.kube.server_clock import server_clock

    own = options.chosen_namespaces(namespace, all_namespaces, kubeconfig, context)
    choice = Choice(namespace=None if all_namespaces else namespace)
    settings = Settings(
        install_namespace, options.chosen_context(kubeconfig, context), allow_edits, _past(prometheus, header)
    )
    try:
        listener = listen(port)
    except OSError as error:
        options.fail(f"cannot listen on 127.0.0.1:{port}: {error.strerror}. Choose another --port")

    async def run(api: "Api") -> None:
        source = await fleet_or_own(api, install_namespace, own, await server_clock(api))
        await serve_locally(Live(api, source, choice), listener, settings, open_browser=browser)

    with listener, _until_signalled():
        options.with_cluster(kubeconfig, context, run)


def console(
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Plain HTTP. Put TLS in front of it.")] = ":8470",
    title: Annotated[str, Option(metavar="TEXT", help="The cluster's name, for the page's header.")] = "",
    read_only: Annotated[bool, Option("--read-only", help="Save nothing, whatever a user's rights.")] = False,
    prometheus: Prometheus = None,
    header: Headers = None,
    install_namespace: InstallNamespace = options.INSTALL_NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Serve the page to everyone, as the chart does. Each person signs in, and has their own rights."""
    from gpuslice.console.routes import Settings
    from gpuslice.console.server import serve_everyone
    from gpuslice.kube.service import parse_address

    address = parse_address(listen)
    settings = Settings(install_namespace, title, not read_only, _past(prometheus, header))
    with _until_signalled():
        options.with_cluster(kubeconfig, context, lambda api: serve_everyone(api, address, settings))


def _past(prometheus: str | None, headers: list[str] | None) -> "Past | None":
    from gpuslice.console.past import Past

    return Past(prometheus, headers or ()) if prometheus else None


@contextlib.contextmanager
def _until_signalled() -> Iterator[None]:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start without it
    with contextlib.suppress(KeyboardInterrupt):
        yield
