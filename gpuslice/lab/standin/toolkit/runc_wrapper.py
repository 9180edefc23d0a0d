"""Wraps runc's `create` and `delete`. Its arguments are the runtime handler, and runc's command line.

It runs three times for every container, so it imports little, late, and only from the standard library.
The driver's daemon does the work.
"""

import _json
import _socket
import os
import sys

CONTROL_SOCKET = "/run/gpu-stand-in/control"
DONE = b'{"result": null}\n'


def call(method: str, *arguments: str) -> bytes:
    """It avoids importing json, because every container waits for this script to start."""
    request = ", ".join(map(_json.encode_basestring_ascii, (method, *arguments)))
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(CONTROL_SOCKET)
    connection.sendall(f"[{request}]\n".encode())
    with os.fdopen(connection.detach(), "rb") as replies:
        return replies.readline()


def create(handler: str, runc: list[str]) -> int:
    bundle = os.path.realpath(runc[runc.index("--bundle") + 1])
    if (reply := call("prepare", handler, bundle)) == DONE:
        if status := os.spawnv(os.P_WAIT, runc[0], runc):
            return status
        if (reply := call("created", bundle)) == DONE:
            return 0
    report(reply, log=runc[runc.index("--log") + 1])
    return 1


def report(reply: bytes, log: str) -> None:
    """containerd takes the reason for a failure from runc's log."""
    import json
    from pathlib import Path

    message = f"stand-in NVIDIA runtime: {json.loads(reply)['error']}"
    with Path(log).open("a") as file:
        print(json.dumps({"level": "error", "msg": message}), file=file)


def delete(_handler: str, runc: list[str]) -> int:
    status = os.spawnv(os.P_WAIT, runc[0], runc)
    call("mirror.follow_cgroups")
    return status


if __name__ == "__main__":
    sys.exit((create if "create" in sys.argv else delete)(sys.argv[1], sys.argv[2:]))
