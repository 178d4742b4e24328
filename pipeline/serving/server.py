"""Runs the application in uvicorn, in this process."""

import gc
import ipaddress
import resource
import signal
import socket
from contextlib import suppress

import uvicorn

from pipeline.console import say
from pipeline.plugins.errors import BertfuseError
from pipeline.serving.app import Service

_BACKLOG = 4096
# Each turn of the event loop accepts one connection from each listening socket. Under load a turn takes milliseconds,
# and new clients and health checks would wait for seconds, so the loop gets copies of the socket.
_ACCEPTS_A_TURN = 32
_IDLE_SECONDS = 75  # longer than load balancers keep a connection, so that none is closed just as it is reused
SHUTDOWN_SECONDS = 300  # for clients that never read their answers


def listening(host: str, port: int) -> socket.socket:
    """Clients that connect before the model is ready wait for it."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise BertfuseError(f"cannot listen on {host!r}, port {port} ({error}): change --host or --port") from error


def announce(name: str, address: tuple[str, int], has_key: bool) -> None:
    host, port = address
    if not has_key and not ipaddress.ip_address(host).is_loopback:
        say("Anyone who can reach this machine can use the server: --api-key restricts it.")
    say(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}")


def run(service: Service, listener: socket.socket) -> None:
    """Until SIGTERM or SIGINT, and then until what was accepted is answered."""
    with suppress(ValueError, OSError):  # each connection is a file, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    config = uvicorn.Config(
        service.application(),
        loop="uvloop",
        http="httptools",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has finished. With its own handler in place, that is a clean end.
    stops = [
        each for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN
    ]
    handlers = {number: signal.signal(number, server.handle_exit) for number in stops}
    gc.freeze()  # or each full collection would walk the model's graph while requests wait
    try:
        server.run([listener, *(listener.dup() for _ in range(_ACCEPTS_A_TURN - 1))])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
