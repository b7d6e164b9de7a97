import base64
import http.client
import re
import socket
import ssl
import urllib.error
import urllib.request
from contextlib import closing
from importlib import import_module

import grpc
import pytest
import trustme
from aiohttp import web

from collector import Client, CollectorError, Credentials, QueryClient
from collector.client.transport.connection import open_channel
from collector.model.errors import InputError
from collector.server.access import Access
from collector.server.settings import Settings
from collector.server.web import routes
from tests.daemons import ROOT, Daemon

TOKENS = {"write": "secret-of-writers", "read": "secret-of-readers", "admin": "secret-of-admins"}
NEEDS = dict(re.findall(r"^\| `(\w+)` \| (write|read|admin) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
"""The right that each service needs, as the manual promises."""


def every_method():
    """Of every proto in the project. The Peer service exists in a cluster only, whose tests cover it."""
    for path in sorted((ROOT / "protos/collector/proto/v1").glob("*.proto")):
        for service in import_module(f"collector.proto.v1.{path.stem}_pb2").DESCRIPTOR.services_by_name.values():
            yield from (method for method in service.methods if service.name != "Peer")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("keys"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, issuer in (("server", authority), ("client", authority), ("stranger", trustme.CA())):
        issued = issuer.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "read").write_bytes(b"\xef\xbb\xbfan-older-token\r\n" + TOKENS["read"].encode() + b"\r\n")
    return folder


@pytest.fixture(scope="module")
def guarded(keys):
    flags = ("--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key", "--read-token-file", keys / "read")
    env = {"OPCOLLECTOR_WRITE_TOKEN": TOKENS["write"], "OPCOLLECTOR_ADMIN_TOKEN": TOKENS["admin"]}
    with Daemon(keys / "data", *flags, "--log-level", "debug", env=env) as daemon:
        yield daemon
        assert "secret-of" not in daemon.log()


def http_status(daemon, path, keys, authorization=None, identity=None):
    context = ssl.create_default_context(cafile=keys / "ca.pem")
    if identity:
        context.load_cert_chain(keys / f"{identity}.pem", keys / f"{identity}.key")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    request = urllib.request.Request(
        daemon.http + path, headers={"Authorization": authorization} if authorization else {}
    )
    try:
        with opener.open(request, timeout=60) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.parametrize("holder", [None, "wrong", "write", "read", "admin"])
def test_every_rpc_demands_its_right(guarded, keys, holder):
    with open_channel(guarded.address, Credentials(TOKENS.get(holder, holder), keys / "ca.pem")) as channel:
        for method in every_method():
            service = method.containing_service
            call = channel.stream_stream(f"/{service.full_name}/{method.name}")(iter([b""]), timeout=60)
            try:
                list(call)
            except grpc.RpcError:
                assert call.code() != grpc.StatusCode.UNIMPLEMENTED
            if holder not in TOKENS:
                assert call.code() == grpc.StatusCode.UNAUTHENTICATED, method.name
            elif holder in ("admin", NEEDS[service.name]):
                assert call.code() in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT), method.name
            else:
                assert call.code() == grpc.StatusCode.PERMISSION_DENIED, method.name


def test_every_route_but_the_probes_demands_the_right_to_read(guarded, keys):
    app = web.Application()
    routes.add_to(app, engine=None)
    paths = {resource.canonical.replace("{", "").replace("}", "") for resource in app.router.resources()}
    assert "/" in paths
    for path in paths | {"/metrics", "/no-such-page"}:
        statuses = [
            http_status(guarded, path, keys, token and f"Bearer {token}") for token in (None, "x", TOKENS["write"])
        ]
        assert statuses == [401, 401, 403], path
        assert http_status(guarded, path, keys, f"Bearer {TOKENS['read']}") not in (401, 403, 500), path
    assert [http_status(guarded, path, keys) for path in ("/healthz", "/readyz")] == [200, 200]
    assert http_status(guarded, "/", keys, "Basic " + base64.b64encode(f"me:{TOKENS['read']}".encode()).decode()) == 200


def test_token_in_a_request_that_does_not_parse_is_not_logged(guarded, keys):
    context = ssl.create_default_context(cafile=keys / "ca.pem")
    plain = socket.create_connection(("127.0.0.1", int(guarded.http.rpartition(":")[2])))
    with context.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {TOKENS['read']}\x01\r\n\r\n".encode())
        assert b" 400 " in connection.recv(1000)
    assert "secret-of" not in guarded.log()


def test_client_and_commands_take_tls_and_tokens(guarded, keys):
    with Client(guarded.address, run="r", credentials=Credentials(TOKENS["write"], keys / "ca.pem")) as client:
        client.step_done(0, 1)
        assert client.flush(60)
    env = {"OPCOLLECTOR_CA_FILE": str(keys / "ca.pem")}
    assert "OPCOLLECTOR_TOKEN" in guarded.cli("runs", env=env, check=False).stderr
    assert "TLS settings" in guarded.cli("runs", check=False).stderr
    env["OPCOLLECTOR_TOKEN_FILE"] = str(keys / "read")
    assert guarded.cli("runs", env=env).stdout.splitlines()[1].startswith("r ")
    assert "lacks the admin right" in guarded.cli("delete", "r", env=env, check=False).stderr


def test_mutual_tls_lets_in_only_certificates_of_its_authority(start_daemon, keys):
    daemon = start_daemon(
        "--tls-cert", keys / "server.pem", "--tls-key", keys / "server.key", "--tls-client-ca", keys / "ca.pem"
    )

    def list_runs(identity):
        files = (keys / f"{identity}.pem", keys / f"{identity}.key") if identity else ()
        with QueryClient(daemon.address, credentials=Credentials(None, keys / "ca.pem", *files)) as query:
            return list(query.list_runs().runs)

    assert (list_runs("client"), http_status(daemon, "/metrics", keys, identity="client")) == ([], 200)
    for identity in (None, "stranger"):
        with pytest.raises(CollectorError):
            list_runs(identity)
        with pytest.raises(OSError):
            http_status(daemon, "/metrics", keys, identity=identity)


@pytest.mark.parametrize("flag", ["listen", "http_listen"])
def test_listening_beyond_loopback_needs_tls_and_authentication_or_insecure(keys, flag):
    wide, tls = {flag: "0.0.0.0:0"}, {"tls_cert": keys / "server.pem", "tls_key": keys / "server.key"}
    token = {"read_token_file": keys / "read"}
    for too_little in ({}, tls, token):
        with pytest.raises(InputError, match="--insecure"):
            Access(Settings(**wide, **too_little), {})
    assert Access(Settings(**wide, **tls, **token), {}).rights("") == frozenset()
    assert len(Access(Settings(**wide, insecure=True), {}).rights("")) == 3


def test_a_client_names_a_ca_file_that_is_not_pem(keys):
    with pytest.raises(InputError, match="read must be a PEM file"):
        Credentials(ca_file=keys / "read").tls()


def test_no_word_of_a_comment_or_of_a_phrase_becomes_a_token(tmp_path):
    (tmp_path / "tokens").write_text("# admin tokens\n\n  the-token \n")
    access = Access(Settings(admin_token_file=tmp_path / "tokens"), {})
    assert [word for word in ("#", "admin", "the-token") if access.rights(f"Bearer {word}")] == ["the-token"]
    (tmp_path / "tokens").write_text("the-token alice\n")
    with pytest.raises(InputError, match="without spaces"):
        Access(Settings(admin_token_file=tmp_path / "tokens"), {})
    with pytest.raises(InputError, match="OPCOLLECTOR_READ_TOKEN must hold"):
        Access(Settings(), {"OPCOLLECTOR_READ_TOKEN": "a long phrase"})


def test_empty_token_file_or_wrong_key_stops_the_daemon(keys, tmp_path):
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(InputError, match="must hold a token"):
        Access(Settings(admin_token_file=tmp_path / "empty"), {})
    with pytest.raises(InputError, match="not a PEM pair"):
        Access(Settings(tls_cert=keys / "server.pem", tls_key=keys / "client.key"), {})


def test_daemon_that_trusts_its_machine_answers_only_under_a_loopback_name(shared_daemon):
    def status(host):
        with closing(http.client.HTTPConnection(shared_daemon.http.removeprefix("http://"))) as connection:
            connection.request("GET", "/metrics", headers={"Host": host})
            return connection.getresponse().status

    assert [status(host) for host in ("localhost:9", "[::1]:7448", "rebound.example:7448", "a:b")] == [
        200,
        200,
        403,
        403,
    ]
