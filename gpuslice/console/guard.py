"""Keeps other sites from reading the console, framing it or making it act."""

import re
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

# Any port, because ssh may forward another to ours. It is the name that a hostile site's DNS cannot fake.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?")
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to parse any string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    if "Sec-Fetch-Site" in request.headers:  # as on HTTPS and loopback. Elsewhere this is an error
        response.headers["Cross-Origin-Opener-Policy"] = "same-origin"


@web.middleware
async def only_on_loopback(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not _LOOPBACK.fullmatch(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text="gpuslice ui answers only its own page, at 127.0.0.1 or localhost.\n")
    return await handler(request)


@web.middleware
async def only_our_own_page(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A link from elsewhere may open the page, which holds no data. Only the page may fetch the rest."""
    is_the_page = request.method == "GET" and request.path == "/"
    is_link = is_the_page and request.headers.get("Sec-Fetch-Dest") == "document"
    if not (is_link or _is_same_origin(request)):
        raise web.HTTPForbidden(text="gpuslice answers only its own page.\n")
    # Another site's form cannot send this type, and its script would first have to be given leave.
    if request.can_read_body and request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="Send application/json.\n")
    return await handler(request)


def _is_same_origin(request: web.Request) -> bool:
    """Browsers say so themselves, except over plain HTTP. Programs send neither header."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin" or (site == "none" and request.method == "GET")
    if (origin := request.headers.get("Origin")) is None:
        return True
    try:
        return urlsplit(origin).netloc == request.host
    except ValueError:
        return False
