"""Who may talk to the server. It runs the code that it is sent, so this comes before any route and any body."""

from __future__ import annotations

import base64
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kernelvet.errors import UsageError
from kernelvet.server.refusal import Refusal

TOKEN = "KERNELVET_TOKEN"

_TOKEN = re.compile(r"[!-~]{16,1024}")
_HOST = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<other>[^:]+))(?::[0-9]*)?")


def address(host: str, token: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Where to listen. A name is not taken, since what it stands for can change."""
    try:
        chosen = ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host.strip("[]"))
    except ValueError:
        raise UsageError(f"--host is {host!r}; give an IP address, such as 127.0.0.1") from None
    if token is not None and not _TOKEN.fullmatch(token):
        raise UsageError(f"{TOKEN} must be 16 to 1,024 ASCII characters with no spaces; try `openssl rand -hex 32`")
    if token is None and not chosen.is_loopback:
        raise UsageError(f"whoever reaches {host} could run code here; set {TOKEN}, as with `openssl rand -hex 32`")
    return chosen


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["method"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> Refusal | None:
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return Refusal(403, "requests from web pages are refused")
        if self._token is not None:
            if not hmac.compare_digest(_credential(headers.get("authorization", "")), self._token.encode()):
                return Refusal(401, "send the server's token as `Authorization: Bearer`, or as the URL's password")
        elif not _names_loopback(headers.get("host", "")):  # A page can point its own name at this machine.
            return Refusal(403, f"a server with no {TOKEN} answers only to localhost or a loopback address")
        # A page can post the other types without its browser asking first.
        if method == "POST" and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            return Refusal(415, "the body's Content-Type must be application/json")
        return None


def _credential(authorization: str) -> bytes:
    """KernelGYM's client sets no header of its own, but sends a URL's password as Basic."""
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode() if scheme.lower() == "bearer" else b""


def _names_loopback(host: str) -> bool:
    if not (parts := _HOST.fullmatch(host.lower())):
        return False
    try:
        return parts["other"] == "localhost" or ipaddress.ip_address(parts["six"] or parts["other"]).is_loopback
    except ValueError:
        return False
