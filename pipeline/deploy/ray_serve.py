"""Runs the server's application on Ray Serve, with a replica on each GPU."""

import logging
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from starlette.applications import Starlette

from pipeline import console
from pipeline.artifact.loading import Artifact
from pipeline.deploy.ray_cluster import ray_cluster
from pipeline.deploy.ray_workers import fingerprint_of, require_model, workers_for
from pipeline.plugins.errors import BertfuseError
from pipeline.serving import server
from pipeline.serving.app import Service
from pipeline.serving.limits import Limits
from pipeline.serving.model import record_of, served_model

_NAME = "bertfuse"
# By default it gives the proxy 15 seconds to start, which a busy machine needs for the imports alone.
_PATIENT_CONTROLLER = {"runtime_env": {"env_vars": {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30"}}}
_HEALTH_SECONDS = 2  # between checks of a replica


def _keep_to_the_nodes_address(stack: ExitStack) -> None:
    """A replica's own gRPC port is on every interface, even in a cluster on loopback. No setting moves it."""
    import ray
    from ray.serve._private import replica

    add_port, host = replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    stack.enter_context(mock.patch.object(replica, "add_port_to_grpc_server", lambda each, _: add_port(each, address)))


class _Replica:
    def __init__(self, path: Path, fingerprint: str, name: str, limits: Limits, key_digest: bytes | None) -> None:
        self._opened = ExitStack()
        _keep_to_the_nodes_address(self._opened)
        require_model(path, fingerprint)
        self._service = Service(self._opened.enter_context(served_model(path, name)), limits, key_digest)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._service.application()

    async def check_health(self) -> None:
        """Ray replaces a replica whose model keeps failing."""
        await self._service.require_health()

    async def runs_on(self) -> str:
        return self._service.model.runs_on


def _deployment(serve: Any, workers: int, on_gpus: bool, limits: Limits) -> Any:
    return serve.deployment(
        serve.ingress()(_Replica),
        name="Replica",
        num_replicas=workers,
        ray_actor_options={"num_gpus": 1, "num_cpus": 0} if on_gpus else {"num_cpus": 1},
        # A full replica still takes requests, so that it refuses them in their API's own shape.
        max_ongoing_requests=2 * limits.requests + 16,
        max_queued_requests=limits.requests,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_timeout_s=server.SHUTDOWN_SECONDS,
        max_constructor_retry_count=3,
    )


def serve_on_ray(
    path: Path, name: str, address: tuple[str, int], limits: Limits, key_digest: bytes | None, workers: int | None
) -> None:
    """Until a signal stops it. Replicas then finish what they accepted."""
    record_of(target := Artifact.at(path := path.resolve()))
    level = logging.INFO if console.verbose else logging.CRITICAL
    logs = {"log_level": logging.getLevelName(level), "enable_access_log": False}
    with ray_cluster() as ray:
        try:
            from ray import serve
        except ImportError as error:
            raise BertfuseError(f"--ray needs Ray Serve ({error}): `pip install '.[ray]'` adds it") from error
        logging.getLogger("ray.serve").setLevel(level)
        if serve.status().proxies or serve.status().applications:
            raise BertfuseError(
                "Ray Serve is already running on this cluster, with an address of its own: "
                "stop it with `serve shutdown`, or use another cluster"
            )
        count, on_gpus = workers_for(ray, target, workers)
        application = _deployment(serve, count, on_gpus, limits).bind(
            path, fingerprint_of(path), name, limits, key_digest
        )
        try:
            try:
                http = {"host": address[0], "port": address[1]}
                serve.start("HeadOnly", http, logging_config=logs, controller_options=_PATIENT_CONTROLLER)
                runs_on = serve.run(application, name=_NAME, logging_config=logs).runs_on.remote().result()
            except (RuntimeError, TimeoutError, ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
                cause = str(error).strip().splitlines()[-1:]
                raise BertfuseError(
                    f"Ray Serve did not start, and --verbose shows its log: {''.join(cause)}"
                ) from error
            console.say(f"Running {count} replica{'s' * (count > 1)} on {runs_on}.")
            with suppress(KeyboardInterrupt):
                server.announce(name, address, key_digest is not None)
                while True:
                    time.sleep(1)
            serve.delete(_NAME)  # first, so that the proxy is still there to carry the last answers
        finally:
            serve.shutdown()
