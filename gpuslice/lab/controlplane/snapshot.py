"""Putting etcd back as it was. The API server follows, which costs less than starting another."""

import base64
import contextlib
import http.client
import json
import socket
from pathlib import Path

from gpuslice.lab.api import Json
from gpuslice.lab.errors import LabError

# In etcd's JSON, keys and values are base64. "0" comes just after "/", with which every key begins.
_EVERY_KEY = {"key": base64.b64encode(b"/").decode(), "range_end": base64.b64encode(b"0").decode()}


class Snapshot:
    def __init__(self, etcd_socket: Path) -> None:
        self._socket = etcd_socket
        self._stored = self._read(keys_only=False)

    def restore(self) -> None:
        """Nothing but the API server may be writing."""
        present = self._read(keys_only=True)  # a reply may have only 4 MiB
        for key in present.keys() - self._stored.keys():
            self._call("deleterange", {"key": key})
        for key, stored in self._stored.items():
            if present.get(key, {}).get("mod_revision") != stored["mod_revision"]:
                self._call("put", {"key": key, "value": stored["value"]})

    def _read(self, *, keys_only: bool) -> dict[str, Json]:
        reply = self._call("range", {**_EVERY_KEY, "keys_only": keys_only})
        return {each["key"]: each for each in reply["kvs"]}

    def _call(self, verb: str, body: Json) -> Json:
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self._socket))
            connection.request("POST", f"/v3/kv/{verb}", json.dumps(body))
            reply: Json = json.load(connection.getresponse())
        if "error" in reply:
            raise LabError(f"etcd refused a {verb}: {reply['error']}")
        return reply
