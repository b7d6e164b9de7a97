"""Who may do what: TLS and bearer tokens, the same on gRPC and HTTP."""

import base64
import binascii
import hashlib
import hmac
import re
import ssl
from collections.abc import Mapping
from enum import Enum

import grpc

from collector.client.transport.connection import parse_tokens, read_tokens
from collector.model.errors import InputError
from collector.server.settings import Settings, is_loopback


class Right(Enum):
    WRITE = "write"
    READ = "read"
    ADMIN = "admin"


class Access:
    """Without any token, everyone has every right. Raises InputError for settings that cannot work or are unsafe."""

    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        self._settings = settings
        self._digests: list[tuple[bytes, frozenset[Right]]] = []
        for right in Right:
            variable = f"OPCOLLECTOR_{right.name}_TOKEN"
            tokens = parse_tokens(environment[variable], variable) if environment.get(variable) else []
            if path := getattr(settings, f"{right.value}_token_file"):
                tokens += read_tokens(path)
            granted = frozenset(Right if right is Right.ADMIN else [right])
            self._digests += [(_digest(token), granted) for token in tokens]
        self.http_tls = self._load_tls()
        guarded = settings.tls_cert and (self._digests or settings.tls_client_ca)
        for flag, address in (("--listen", settings.listen), ("--http-listen", settings.http_listen)):
            if not (is_loopback(address) or guarded or settings.insecure):
                raise InputError(
                    f"{flag} {address} reaches beyond this machine: set --tls-cert and --tls-key, and tokens or "
                    "--tls-client-ca; or pass --insecure to let anyone there in"
                )

    def answers_to(self, host: str) -> bool:
        """A daemon that trusts its machine must not answer a web page whose own name was pointed at that machine."""
        if self._digests or self.http_tls or self._settings.insecure:
            return True
        match = re.fullmatch(r"(\[[^\]]+\]|[^:]+)(:\d+)?", host.lower())
        return match is not None and is_loopback(f"{match[1]}:0")

    def rights(self, authorization: str) -> frozenset[Right]:
        """Of an Authorization header: a bearer token, or for browsers the token as the password of basic login."""
        if not self._digests:
            return frozenset(Right)
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() == "basic":
            try:
                token = base64.b64decode(token).decode("latin-1").partition(":")[2]
            except (binascii.Error, ValueError):
                return frozenset()
        elif scheme.lower() != "bearer":
            return frozenset()
        # Digests are all of one length, and each is compared, so the time taken tells nothing about a token.
        digest = _digest(token.strip())
        return frozenset().union(*(granted for known, granted in self._digests if hmac.compare_digest(known, digest)))

    def grpc_tls(self) -> grpc.ServerCredentials | None:
        cert, key, client_ca = self._settings.tls_cert, self._settings.tls_key, self._settings.tls_client_ca
        if not (cert and key):
            return None
        authority = client_ca.read_bytes() if client_ca else None
        return grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], authority, bool(client_ca))

    def _load_tls(self) -> ssl.SSLContext | None:
        cert, key, client_ca = self._settings.tls_cert, self._settings.tls_key, self._settings.tls_client_ca
        if not (cert or key or client_ca):
            return None
        if not (cert and key):
            raise InputError("TLS needs both --tls-cert and --tls-key")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, password="")
        except OSError as error:
            files = f"--tls-cert {cert} and --tls-key {key}"
            raise InputError(f"{files} are not a PEM pair without a passphrase: {error.strerror}") from None
        if client_ca:
            try:
                context.load_verify_locations(client_ca)
            except OSError as error:
                raise InputError(f"--tls-client-ca {client_ca} is not a PEM certificate: {error.strerror}") from None
            context.verify_mode = ssl.CERT_REQUIRED
        return context


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
