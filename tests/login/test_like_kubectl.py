"""The real kubectl and gpuslice, given the same files and environment, reach one server as one user."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from typer.testing import CliRunner

from gpuslice.cli.main import app
from gpuslice.lab import conda
from tests.login.servers import EXPIRED, FRESH, NOT_LOOPBACK, RENEWED, Authority, b64

GPUSLICE = Path(sys.executable).with_name("gpuslice")
NO_CA = {"certificate-authority-data": None}


def kubectl(*flags):
    return conda.kubernetes() / "kubectl", "get", "--raw", "/api/v1/nodes/n", *flags


def gpuslice(*flags):
    return GPUSLICE, "uncordon", "n", "0", *flags


def run(world, command, stdin=subprocess.DEVNULL):
    """What the servers saw, taken together, and the command's errors."""
    world.calls.clear()
    done = subprocess.run(
        command, env=world.env, stdin=stdin, capture_output=True, text=True, cwd="/", timeout=120
    )
    assert "Traceback" not in done.stderr
    return seen_in(world), done.stderr


def run_here(world, command):
    """The same for gpuslice, in this process. Starting another for each case would take most of the time."""
    world.calls.clear()
    with mock.patch.dict(os.environ, world.env, clear=True), contextlib.chdir("/"):
        done = CliRunner().invoke(app, command[1:], catch_exceptions=False)
    return seen_in(world), done.stderr


def seen_in(world):
    return {key: value for call in world.calls for key, value in call.items() if key != "path"}


def reached(server="dev", token="dev", **more):
    return {"server": server, **({"authorization": f"Bearer {token}"} if token else {}), **more}


def files(world):
    certificate, key = world.authority.issue("ann")
    for name, text in {"ca": world.authority.certificate, "crt": certificate, "key": key}.items():
        world.write(f"team/tls/{name}", text)
    user = {"client-certificate": "tls/crt", "client-key": "../team/tls/key"}
    config = world.config(user=user, cluster=NO_CA | {"certificate-authority": "tls/ca"})
    world.listed(empty="", **{"team/config": config})


def token_file(world, **more):
    world.write(".kube/token", "from-file\r\n")
    world.usual(user={"tokenFile": "token", **more})


def far(world, **variables):
    """The values name a proxy as {proxy}, and the server's port as {port}."""
    world.usual(cluster={"server": world.url("dev", NOT_LOOPBACK)})
    names = {name: f"127.0.0.1:{server.port}" for name, server in world.servers.items()}
    world.env |= {
        key: text.format(**names, port=world.servers["dev"].port) for key, text in variables.items()
    }


def loopback(world, host):
    world.usual(cluster={"server": world.url("dev", host)})
    world.env["HTTPS_PROXY"] = world.url("proxy", scheme="http")


def own_proxy(world, url, host="127.0.0.1"):
    world.usual(cluster={"server": world.url("dev", host), "proxy-url": url})
    world.env |= {"HTTPS_PROXY": world.url("other-proxy", scheme="http"), "NO_PROXY": "*"}


def only(config, *sections):
    return {section: config[section] for section in sections}


IMPERSONATION = {
    "as": "ann",
    "as-uid": "7",
    "as-groups": ["ml", "ops"],
    "as-user-extra": {"example.com/team": ["a", "b"]},
}
AS_ANN = [
    "extra-example.com%2fteam=a",
    "extra-example.com%2fteam=b",
    "group=ml",
    "group=ops",
    "uid=7",
    "user=ann",
]

CASES = {
    # Which files, and which of their entries.
    "the usual file": (lambda w: w.usual(), reached()),
    "KUBECONFIG over the usual file": (lambda w: (w.usual("prod"), w.listed(a=w.config())), reached()),
    "the first current context": (lambda w: w.listed(a=w.config(), b=w.config("prod")), reached()),
    "the first entry of a name": (
        lambda w: w.listed(a=w.config(called="default"), b=w.config("prod", called="default")),
        reached(),
    ),
    "entries are not blended": (
        lambda w: w.listed(a=w.config(), b=w.config(user={"token": "b", "as": "root"})),
        reached(),
    ),
    "a context of one file, with the entries of others": (
        lambda w: w.listed(
            a=only(w.config("prod"), "users"),
            b={"current-context": "prod", "contexts": None},
            c=only(w.config("prod"), "clusters", "contexts"),
            d=w.config(),
        ),
        reached("prod", "prod"),
    ),
    "missing and empty files": (lambda w: w.listed(a=None, b="", c="# none\n", d=w.config()), reached()),
    "JSON": (lambda w: w.listed(a=json.dumps(w.config(), indent="\t")), reached()),
    "UTF-16, as PowerShell saves": (lambda w: w.listed(a=yaml.dump(w.config()).encode("utf-16")), reached()),
    "a date for a name": (
        lambda w: w.listed(a=yaml.dump(w.config(called="X")).replace(": X\n", ": 2026-01-01\n")),
        reached(),
    ),
    "paths are relative to their file": (files, reached(token=None, certificate="ann")),
    # Ways to log in.
    "a token file": (token_file, reached(token="from-file")),
    "a token file over a token": (lambda w: token_file(w, token="t"), reached(token="from-file")),
    "a password": (
        lambda w: w.usual(user={"username": "zoë", "password": "a:b"}),
        reached(token=None, authorization=f"Basic {b64('zoë:a:b')}"),
    ),
    "a certificate and a token": (
        lambda w: w.usual(user=w.certificate("ann") | {"token": "dev"}),
        reached(certificate="ann"),
    ),
    "impersonation": (lambda w: w.usual(user={"token": "dev"} | IMPERSONATION), reached(**{"as": AS_ANN})),
    "a plugin's token": (lambda w: w.usual(user=w.plugin({"token": "t"})), reached(token="t")),
    "a plugin's certificate": (
        lambda w: w.usual(user=w.plugin(w.issued("bob"))),
        reached(token=None, certificate="bob"),
    ),
    "a plugin beside its file": (
        lambda w: w.usual(user=w.plugin({"token": "t"}, command="../bin/login")),
        reached(token="t"),
    ),
    "a token over a plugin": (lambda w: w.usual(user=w.plugin({"token": "t"}) | {"token": "dev"}), reached()),
    "a certificate over a plugin": (
        lambda w: w.usual(user=w.plugin({"token": "t"}) | w.certificate("ann")),
        reached(token=None, certificate="ann"),
    ),
    "OIDC": (lambda w: w.usual(user=w.oidc(FRESH)), reached(token=FRESH)),
    "OIDC for a public client": (
        lambda w: w.usual(user=w.oidc(EXPIRED, **{"client-id": "public", "client-secret": ""})),
        reached(token=RENEWED),
    ),
    "no secret over plain HTTP": (
        lambda w: w.usual(
            user={"token": "t", "as": "ann"}, cluster={"server": w.url("plain", scheme="http")}
        ),
        reached("plain", None, **{"as": ["user=ann"]}),
    ),
    "a server with no scheme": (
        lambda w: w.usual(cluster={"server": w.url("plain").removeprefix("https://")}),
        reached("plain", None),
    ),
    # Trust.
    "no check": (lambda w: w.usual(cluster=NO_CA | {"insecure-skip-tls-verify": True}), reached()),
    "the system's authorities": (
        lambda w: (
            w.usual(cluster=NO_CA),
            w.env.update(SSL_CERT_FILE=str(w.write("ca", w.authority.certificate))),
        ),
        reached(),
    ),
    # Proxies.
    "HTTPS_PROXY": (lambda w: far(w, HTTPS_PROXY="http://{proxy}"), reached(via="proxy")),
    "lower case, and no scheme": (lambda w: far(w, https_proxy="{proxy}"), reached(via="proxy")),
    "upper case first": (
        lambda w: far(w, HTTPS_PROXY="{proxy}", https_proxy="{other-proxy}"),
        reached(via="proxy"),
    ),
    "the variables of other schemes": (
        lambda w: far(w, HTTP_PROXY="{proxy}", ALL_PROXY="{proxy}"),
        reached(),
    ),
    "a proxy's password": (
        lambda w: far(w, HTTPS_PROXY="http://u:p%40@{proxy}"),
        reached(via=f"proxy Basic {b64('u:p@')}"),
    ),
    "a range in NO_PROXY": (lambda w: far(w, HTTPS_PROXY="{proxy}", NO_PROXY="a.test, 0.0.0.0/8"), reached()),
    "a port in NO_PROXY": (lambda w: far(w, HTTPS_PROXY="{proxy}", no_proxy="0.0.0.0:{port}"), reached()),
    "other entries in NO_PROXY": (
        lambda w: far(w, HTTPS_PROXY="{proxy}", NO_PROXY="10.0.0.0/8,::/0,0.0.0.0:1,.0"),
        reached(via="proxy"),
    ),
    "a loopback address": (lambda w: loopback(w, "127.0.0.1"), reached()),
    "localhost": (lambda w: loopback(w, "localhost"), reached()),
    "proxy-url": (lambda w: own_proxy(w, w.url("proxy", scheme="http")), reached(via="proxy")),
    "a proxy with TLS": (lambda w: own_proxy(w, w.url("tls-proxy")), reached(via="tls-proxy")),
    "SOCKS": (lambda w: far(w, HTTPS_PROXY="socks5://{socks}"), reached(via=f"socks {NOT_LOOPBACK}")),
    "SOCKS with a password and a name": (
        lambda w: own_proxy(w, w.url("socks", "u:p@127.0.0.1", "socks5"), "localhost"),
        reached(via="socks u p localhost"),
    ),
}

REFUSED = {
    "an empty file": (lambda w: w.listed(a=""), "it has no contexts"),
    "no file": (lambda w: (w.usual(), w.listed(a=None)), "Set KUBECONFIG"),
    "no current context": (lambda w: w.listed(a=w.config() | {"current-context": ""}), "Pass --context"),
    "an unknown context": (lambda w: w.listed(a=w.config() | {"current-context": "x"}), "no context 'x'"),
    "an unknown cluster": (lambda w: w.listed(a=w.config() | {"clusters": []}), "needs a cluster 'dev'"),
    "a broken second file": (lambda w: w.listed(a=w.config(), b="a: b\nsecret: [}"), "line 2 is not valid"),
    "another kind of file": (lambda w: w.listed(a={"apiVersion": "v1", "kind": "Pod"}), "'Pod'"),
    "a name twice": (lambda w: w.listed(a=w.config() | {"users": w.config()["users"] * 2}), "'dev' twice"),
    "a token and a password": (lambda w: w.usual(user={"token": "t", "username": "u"}), "Remove one"),
    "a token of two lines": (lambda w: w.usual(user={"token": "secret\nb"}), "has a line break"),
    "a missing token file": (lambda w: w.usual(user={"tokenFile": "gone"}), ".kube/gone: No such file"),
    "groups with no user": (lambda w: w.usual(user={"token": "t", "as-groups": ["g"]}), "Add `as`"),
    "a certificate with no key": (
        lambda w: w.usual(user=w.certificate("ann") | {"client-key-data": None}),
        "Add client-key",
    ),
    "an authority that is not checked": (
        lambda w: w.usual(cluster={"insecure-skip-tls-verify": True}),
        "both",
    ),
    "another authority": (
        lambda w: w.usual(cluster={"certificate-authority-data": b64(Authority("other").certificate)}),
        "CERTIFICATE_VERIFY_FAILED",
    ),
    "another name": (lambda w: w.usual(cluster={"tls-server-name": "b.test"}), "CERTIFICATE_VERIFY_FAILED"),
    "another name, through SOCKS": (
        lambda w: w.usual(
            cluster={"tls-server-name": "b.test", "proxy-url": w.url("socks", scheme="socks5")}
        ),
        "CERTIFICATE_VERIFY_FAILED",
    ),
    "a missing plugin": (
        lambda w: w.usual(user=w.plugin(command="absent", installHint="Ask IT for it")),
        "absent cannot be run: No such file or directory. Ask IT for it",
    ),
    "a plugin that fails": (lambda w: w.usual(user=w.plugin(command="false")), "exit status 1"),
    "a plugin that gives nothing": (lambda w: w.usual(user=w.plugin({})), "neither a token nor"),
    "a plugin that needs a terminal": (
        lambda w: w.usual(user=w.plugin({"token": "t"}, interactiveMode="Always")),
        "needs a terminal",
    ),
    "a retired provider": (lambda w: w.usual(user={"auth-provider": {"name": "azure"}}), "Use kubelogin"),
    "a used refresh token": (
        lambda w: w.usual(user=w.oidc(EXPIRED, **{"refresh-token": "x"})),
        "Log in again",
    ),
}


@pytest.mark.parametrize(("arrange", "expected"), CASES.values(), ids=CASES)
def test_both_reach_the_same_server_as_the_same_user(world, arrange, expected):
    for runner, command in (run, kubectl()), (run_here, gpuslice()):
        arrange(world)
        seen, errors = runner(world, command)
        assert seen == expected, (command[0], errors)


@pytest.mark.parametrize(("arrange", "message"), REFUSED.values(), ids=REFUSED)
def test_where_kubectl_reaches_no_cluster_gpuslice_says_why(world, arrange, message):
    arrange(world)
    assert run(world, kubectl())[0].get("server") in (None, "fallback")
    seen, errors = run_here(world, gpuslice())
    assert "server" not in seen
    assert message in errors
    assert "secret" not in errors


@pytest.mark.parametrize("command", [kubectl, gpuslice])
class TestBoth:
    def test_flags_outrank_the_environment(self, world, command):
        world.listed(a=world.config(), b=world.config("prod"))
        assert run(world, command("--context", "prod"))[0] == reached("prod", "prod")
        assert run(world, command("--kubeconfig", world.home / "b"))[0] == reached("prod", "prod")

    def test_a_plugin_is_told_of_the_cluster_and_its_prompt_is_shown(self, world, command):
        extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
        user = world.plugin({"token": "t"}, provideClusterInfo=True, env=[{"name": "TEAM", "value": "ml"}])
        world.usual(user=user, cluster={"tls-server-name": "api.test", "extensions": [extension]})
        assert "Enter the code ABCD" in run(world, command())[1]
        question, team = json.loads((world.home / "asked").read_text())
        assert team == "ml"
        assert question["spec"] == {
            "interactive": False,
            "cluster": {
                "server": world.url("dev"),
                "tls-server-name": "api.test",
                "certificate-authority-data": world.ca,
                "config": {"audience": "a"},
            },
        }

    def test_a_plugin_reads_the_terminal(self, world, command):
        world.usual(user=world.plugin({}))
        keyboard, terminal = os.openpty()
        with os.fdopen(keyboard, "wb", 0) as keys, os.fdopen(terminal) as stdin:
            keys.write(b"typed\n")
            assert run(world, command(), stdin)[0] == reached(token="typed")

    def test_renewed_tokens_are_saved_for_the_next_command(self, world, command):
        (file := world.usual(user=world.oidc(EXPIRED))).chmod(0o600)
        assert run(world, command())[0] == reached(token=RENEWED)
        saved = yaml.safe_load(file.read_text())["users"][0]["user"]["auth-provider"]["config"]
        assert (saved["id-token"], saved["refresh-token"]) == (RENEWED, "second")
        assert file.stat().st_mode & 0o777 == 0o600
        assert run(world, kubectl())[0] == reached(token=RENEWED)

    @pytest.mark.parametrize(
        ("answers", "calls"),
        [
            ([(429, {"Retry-After": 0}), (503, {"Retry-After": 0})], 3),
            ([(429, {"Retry-After": 0})] * 20, 11),
            ([(429, {})], 1),
        ],
    )
    def test_a_call_is_repeated_when_the_server_asks(self, world, command, answers, calls):
        world.usual()
        world.servers["dev"].answers += answers
        run(world, command())
        assert len(world.calls) == calls


def test_the_namespace_and_the_servers_path_are_those_that_kubectl_uses(world):
    rancher = {"server": world.url("dev") + "/k8s/clusters/c-1/"}
    world.listed(a=world.config(namespace="ml", cluster=rancher), b=world.config(namespace="other"))
    for command in (kubectl()[0], "create", "configmap", "c"), (GPUSLICE, "why", "p"):
        run(world, command)
        assert any(call["path"].startswith("/k8s/clusters/c-1/api/v1/namespaces/ml/") for call in world.calls)


@pytest.mark.parametrize(
    ("variables", "via"),
    [
        ({"HTTPS_PROXY": "{proxy}"}, "proxy"),
        ({"HTTPS_PROXY": "{proxy}", "NO_PROXY": "0.0.0.0/8"}, None),
        ({"HTTPS_PROXY": "socks5://{socks}"}, f"socks {NOT_LOOPBACK}"),
    ],
)
def test_report_reaches_prometheus_by_the_same_rules_for_proxies(world, variables, via):
    far(world, **variables)
    world.env["SSL_CERT_FILE"] = str(world.write("ca", world.authority.certificate))
    world.write(".netrc", f"machine {NOT_LOOPBACK} login ann password p").chmod(0o600)
    seen, _ = run(world, (GPUSLICE, "report", "--prometheus", world.url("prod", NOT_LOOPBACK)))
    assert (seen["server"], seen.get("via"), seen["authorization"]) == ("prod", via, f"Basic {b64('ann:p')}")
