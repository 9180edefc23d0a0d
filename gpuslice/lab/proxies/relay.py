"""Carries connections between network namespaces, which a Unix socket can cross and loopback cannot.

The arguments are pairs of where to listen and where to connect, each a loopback port or a socket's name.
Run as a script, it imports only the standard library.
"""

import contextlib
import socket
import sys
import threading
from collections.abc import Callable


def endpoint(text: str) -> tuple[socket.socket, str | tuple[str, int]]:
    if not text.isdigit():
        return socket.socket(socket.AF_UNIX), text
    tcp = socket.socket()
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tcp, ("127.0.0.1", int(text))


def serve(listener: socket.socket, target: str) -> None:
    while True:
        threading.Thread(target=carry, args=(listener.accept()[0], target)).start()


def carry(client: socket.socket, target: str, gate: Callable[[], None] = lambda: None) -> None:
    """`gate` is called before each piece is passed on. It can wait, or raise OSError to hang up."""
    server, address = endpoint(target)
    with client, server, contextlib.suppress(OSError):
        server.connect(address)
        replies = threading.Thread(target=copy, args=(server, client, gate))
        replies.start()
        copy(client, server, gate)
        replies.join()


def copy(source: socket.socket, sink: socket.socket, gate: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            gate()
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def main(arguments: list[str]) -> None:
    for origin, target in zip(arguments[::2], arguments[1::2], strict=True):
        listener, address = endpoint(origin)
        listener.bind(address)
        listener.listen()
        threading.Thread(target=serve, args=(listener, target)).start()


if __name__ == "__main__":
    main(sys.argv[1:])
