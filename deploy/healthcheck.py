"""The container's health check: exits 0 if the daemon beside it answers on /healthz.

It reads the daemon's own variables. Under mutual TLS it shows OPCOLLECTOR_CERT_FILE and OPCOLLECTOR_KEY_FILE.
"""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

TIMEOUT_SECONDS = 10
LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "[::]": "::1"}


def connect() -> HTTPConnection:
    host, _, port = os.environ["OPCOLLECTOR_HTTP_LISTEN"].rpartition(":")
    host = LOOPBACK_OF_WILDCARD.get(host, host.strip("[]"))
    if not os.environ.get("OPCOLLECTOR_TLS_CERT"):
        return HTTPConnection(host, int(port), timeout=TIMEOUT_SECONDS)
    # The certificate names the service, not this address, and no secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    if certificate := os.environ.get("OPCOLLECTOR_CERT_FILE"):
        context.load_cert_chain(certificate, os.environ.get("OPCOLLECTOR_KEY_FILE"))
    return HTTPSConnection(host, int(port), timeout=TIMEOUT_SECONDS, context=context)


def main() -> None:
    try:
        connection = connect()
        connection.request("GET", "/healthz")
        status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        sys.exit(f"the daemon does not answer: {error}")
    if status != 200:
        sys.exit(f"/healthz answered with status {status}")


if __name__ == "__main__":
    main()
