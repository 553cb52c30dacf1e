"""The cap on connections. One past it gets a 503 at once, where it would otherwise wait unanswered."""

import asyncio
import contextlib
import json
import logging
import resource
from typing import Any

from aiohttp import web

from forerec.serving.metrics import ServerMetrics

log = logging.getLogger(__name__)

# Closing a connection with its request unread resets it, and the client may then lose the answer.
_LINGER_SECONDS, _LINGERING = 1, 256
_OTHER_FILES = 4096  # For mapped tables, and connections that are being accepted or refused.


def allow_open_files(connections: int) -> None:
    """Raise this process's limit, which is often 1,024, as far as it needs and may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _OTHER_FILES
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if 0 <= soft < allowed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            soft = allowed
    if 0 <= soft < connections + _LINGERING:
        log.warning(
            "this process may open only %d files: raise `ulimit -n`, or lower --max-connections", soft
        )


class Door:
    """Hands each new connection to the HTTP server, or refuses it."""

    def __init__(self, server: web.Server, limit: int, metrics: ServerMetrics) -> None:
        self.server, self.limit, self.metrics, self.lingering = server, limit, metrics, 0
        metrics.connections.set_function(lambda: len(server.connections))
        body = json.dumps({"error": f"the server has its limit of {limit:,} connections. Try again."})
        self.refusal = (
            "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()

    def protocol(self) -> asyncio.Protocol:
        return _Arrival(self)


class _Arrival(asyncio.Protocol):
    """It stays a connection's protocol only if that is refused, and then ignores what the client sends."""

    def __init__(self, door: Door) -> None:
        self._door = door

    def connection_made(self, transport: Any) -> None:
        door = self._door
        if len(door.server.connections) < door.limit:
            transport.set_protocol(handler := door.server())
            handler.connection_made(transport)
            return
        door.metrics.turned_away.inc()
        door.lingering += 1
        delay = _LINGER_SECONDS if door.lingering <= _LINGERING else 0
        self._timer = asyncio.get_running_loop().call_later(delay, transport.abort)
        transport.write(door.refusal)

    def connection_lost(self, error: Exception | None) -> None:
        self._door.lingering -= 1
        self._timer.cancel()
