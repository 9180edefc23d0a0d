"""A stretch of network between two loopback ports, which can be cut."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Iterator

from gpuslice.lab.proxies import relay


class Link(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, port: int, target: int) -> None:
        super().__init__(("127.0.0.1", port), _Connection)
        self.port, self.target = port, target
        self.stopped = 0  # how often a cut has kept something from passing
        self._is_whole = threading.Event()
        self._is_whole.set()
        self._resets = False
        threading.Thread(target=self.serve_forever, args=(0.2,), name="lab-link", daemon=True).start()

    @contextlib.contextmanager
    def cut(self, *, resets: bool) -> Iterator[None]:
        """Unless it `resets` connections, what was sent arrives after the block, as TCP sends it again."""
        self._resets = resets
        self._is_whole.clear()
        try:
            yield
        finally:
            self._is_whole.set()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def let_pass(self) -> None:
        if not self._is_whole.is_set():
            self.stopped += 1
            if self._resets:
                raise ConnectionResetError
            self._is_whole.wait()


class _Connection(socketserver.BaseRequestHandler):
    server: Link

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        relay.carry(self.request, str(self.server.target), self.server.let_pass)
