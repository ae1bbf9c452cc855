"""The socket, and uvicorn on it."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import resource
import socket

import uvicorn

from kernelvet.errors import UsageError
from kernelvet.server.desk import Desk
from kernelvet.server.routes import application

_SPARE_CONNECTIONS = 1024  # beyond one for each task
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none posts into a connection that is closing
_FAREWELL_SECONDS = 5


def listen(address: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int) -> socket.socket:
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(address), port), family=family, backlog=_SPARE_CONNECTIONS)
    except OSError as error:
        raise UsageError(f"cannot listen on port {port} of {address}: {os.strerror(error.errno or 0)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """`run` returns, or raises the signal again, once a signal comes or the desk stops."""

    def __init__(self, desk: Desk, token: str | None) -> None:
        self._desk = desk
        connections = desk.capacity + _SPARE_CONNECTIONS
        _allow_files(connections + _SPARE_CONNECTIONS + 4 * desk.service.workers)
        super().__init__(
            uvicorn.Config(
                application(desk, token),
                loop="asyncio",
                http="h11",
                ws="none",
                lifespan="off",
                proxy_headers=False,
                server_header=False,
                access_log=False,
                log_level="error",
                limit_concurrency=connections,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_FAREWELL_SECONDS,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._desk.resume()
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._desk.stopped

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._desk.stop()
        await super().shutdown(sockets)


def _allow_files(count: int) -> None:
    """The usual limit of 1,024 is less than a full queue's clients need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count, hard)), hard))
