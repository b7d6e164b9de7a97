"""Who may do what: TLS and bearer tokens, the same on gRPC and HTTP."""

import base64
import hashlib
import hmac
import re
import ssl
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

import grpc

from collector.client.transport.connection import parse_tokens, read_tokens
from collector.model.errors import InputError
from collector.server.settings import Settings, is_loopback

_HOST_HEADER = re.compile(r"(?P<name>\[[^\]]+\]|[^:]+)(:\d+)?")


class Right(Enum):
    WRITE = "write"
    READ = "read"
    ADMIN = "admin"


class _Token(NamedTuple):
    digest: bytes
    rights: frozenset[Right]


class Access:
    """Without any token, everyone has every right. Raises InputError for settings that cannot work or are unsafe."""

    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        self._settings = settings
        self._tokens: list[_Token] = []
        for right in Right:
            granted = frozenset(Right) if right is Right.ADMIN else frozenset([right])
            for token in _tokens_with(right, settings, environment):
                self._tokens.append(_Token(_digest(token), granted))
        self.http_tls = self._load_tls()
        self._refuse_unprotected_addresses()

    def answers_to(self, host: str) -> bool:
        """Whether to answer a request with this Host header.

        A daemon that trusts its machine must not answer a web page whose own name was pointed at that machine.
        """
        if self._tokens or self.http_tls or self._settings.insecure:
            return True
        match = _HOST_HEADER.fullmatch(host.lower())
        return match is not None and is_loopback(f"{match['name']}:0")

    def rights(self, authorization: str) -> frozenset[Right]:
        """The rights that an Authorization header gives."""
        if not self._tokens:
            return frozenset(Right)
        token = _token_in(authorization)
        if token is None:
            return frozenset()
        # Digests are all of one length, and each is compared, so the time taken tells nothing about a token.
        digest = _digest(token.strip())
        rights: frozenset[Right] = frozenset()
        for known in self._tokens:
            if hmac.compare_digest(known.digest, digest):
                rights |= known.rights
        return rights

    def grpc_tls(self) -> grpc.ServerCredentials | None:
        cert, key, client_ca = self._settings.tls_cert, self._settings.tls_key, self._settings.tls_client_ca
        if not (cert and key):
            return None
        return grpc.ssl_server_credentials(
            [(key.read_bytes(), cert.read_bytes())],
            root_certificates=client_ca.read_bytes() if client_ca else None,
            require_client_auth=client_ca is not None,
        )

    def _refuse_unprotected_addresses(self) -> None:
        settings = self._settings
        checks_clients = bool(self._tokens or settings.tls_client_ca)
        if settings.insecure or (settings.tls_cert and checks_clients):
            return
        for flag, address in (("--listen", settings.listen), ("--http-listen", settings.http_listen)):
            if not is_loopback(address):
                raise InputError(
                    f"{flag} {address} reaches beyond this machine: set --tls-cert and --tls-key, and tokens or "
                    "--tls-client-ca; or pass --insecure to let anyone there in"
                )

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


def _tokens_with(right: Right, settings: Settings, environment: Mapping[str, str]) -> list[str]:
    """Those in the right's variable, and those in its file."""
    tokens: list[str] = []
    variable = f"OPCOLLECTOR_{right.name}_TOKEN"
    if environment.get(variable):
        tokens += parse_tokens(environment[variable], variable)
    if path := getattr(settings, f"{right.value}_token_file"):
        tokens += read_tokens(path)
    return tokens


def _token_in(authorization: str) -> str | None:
    """A bearer token, or the password of a basic login, which is how a browser sends one."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return credentials
    if scheme.lower() != "basic":
        return None
    try:
        login = base64.b64decode(credentials).decode("latin-1")
    except ValueError:
        return None
    _user, _, password = login.partition(":")
    return password


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
