"""TLS and tokens between collectors, and credentials for NATS."""

import base64
import hashlib
import json

import grpc
import nkeys
import pytest
import trustme

from collector.client.transport.connection import Credentials, open_channel
from collector.client.worker import Client
from collector.proto.v1.peer_pb2 import PeerRequest
from collector.proto.v1.peer_pb2_grpc import PeerStub
from tests import recordings
from tests.clusters import queries, start_together, whole

pytestmark = pytest.mark.interop


def issue(authority, folder, name):
    certificate, paths = authority.issue_cert("127.0.0.1"), (folder / f"{name}.crt", folder / f"{name}.key")
    certificate.cert_chain_pems[0].write_to_path(paths[0])
    certificate.private_key_pem.write_to_path(paths[1])
    return paths


def refusal(collector):
    collector.spawn()
    assert collector.process.wait(120) == 1
    (line,) = (line for line in collector.log().splitlines() if not line.startswith("{"))  # that is, not logged
    return line


def test_collectors_ask_each_other_over_tls_and_nobody_else_may(start_cluster, tmp_path):
    authority, ca_file = trustme.CA(), tmp_path / "ca.crt"
    authority.cert_pem.write_to_path(ca_file)
    cluster, tokens = start_cluster(), {"OPCOLLECTOR_WRITE_TOKEN": "write", "OPCOLLECTOR_READ_TOKEN": "read"}

    def collector(shard, issuer):
        cert, key = issue(issuer, tmp_path, f"collector-{len(cluster.collectors)}")
        return cluster.collector(shard, "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ca_file, env=tokens)

    first, second = start_together([collector("0/2", authority), collector("1/2", authority)])
    writer, reader = (Credentials(token, ca_file, *issue(authority, tmp_path, token)) for token in ("write", "read"))
    for rank in range(8):
        with Client(second.address, run="r", worker=f"rank-{rank}", credentials=writer) as client:
            client.report_step(0, 1, 2, recording=recordings.steps([0]))
            assert client.flush(60)
    with queries(first, reader) as client:
        assert len(whole(lambda: client.top("r", by="worker")).rows) == 8
        with open_channel(second.address, reader) as channel, pytest.raises(grpc.RpcError) as raised:
            list(PeerStub(channel).Ask(PeerRequest(partitions=[1], list_runs={})))
        assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED

        collector("1/2", trustme.CA()).start()
        assert client.top("r").coverage.partial


def key_pair(prefix):
    return nkeys.from_seed(bytearray(nkeys.encode_seed(hashlib.sha256(bytes([prefix])).digest(), prefix)))


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims | {"version": 2}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def test_nats_takes_a_credentials_file_over_tls(start_cluster, tmp_path):
    operator, account, user = map(
        key_pair, (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    )
    system = nkeys.from_seed(bytearray(nkeys.encode_seed(bytes(32), nkeys.PREFIX_BYTE_ACCOUNT)))
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = unlimited | dict.fromkeys(("conn", "disk_storage", "mem_storage", "streams", "consumer"), -1)
    accounts = {
        account.public_key.decode(): jwt(operator, account, type="account", limits=limits),
        system.public_key.decode(): jwt(operator, system, type="account"),
    }
    creds, ca_file, authority = tmp_path / "user.creds", tmp_path / "ca.crt", trustme.CA()
    creds.write_text(
        f"-----BEGIN NATS USER JWT-----\n{jwt(account, user, type='user', **unlimited)}\n"
        "------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n------END USER NKEY SEED------\n"
    )
    authority.cert_pem.write_to_path(ca_file)
    cert, key = issue(authority, tmp_path, "nats")
    cluster = start_cluster(
        config=f'operator: "{jwt(operator, operator, type="operator")}"\nsystem_account: {system.public_key.decode()}\n'
        f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}\n"
        f'tls {{ cert_file: "{cert}", key_file: "{key}" }}'
    )
    collector = cluster.collector("0/1", "--nats-credentials", creds, "--nats-ca", ca_file).start()
    recordings.send(collector, recordings.steps([0]))
    assert [run["events"] for run in collector.json("runs")] == [2]
    assert "Authorization Violation" in refusal(cluster.collector("0/1", "--nats-ca", ca_file))
    assert "certificate verify failed" in refusal(cluster.collector("0/1", "--nats-credentials", creds))


def test_a_password_in_the_url_is_used_and_never_shown(start_cluster):
    cluster = start_cluster(config="authorization { user: collector, password: sesame }")
    right, wrong = (cluster.urls.replace("//", f"//collector:{password}@") for password in ("sesame", "barley"))
    assert "sesame" not in cluster.collector("0/1", "--nats", right).start().log()
    line = refusal(cluster.collector("0/1", "--nats", wrong))
    assert "check the credentials" in line
    assert "barley" not in line
