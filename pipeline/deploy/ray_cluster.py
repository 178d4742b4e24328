"""Joins the Ray cluster that RAY_ADDRESS names, or else starts one that keeps to this machine."""

import ctypes
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any
from unittest import mock

from pipeline import console, exits
from pipeline.plugins.errors import BertfuseError, first_line

_PR_SET_CHILD_SUBREAPER = 36
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_USAGE_DISABLED": "1"}


def _private() -> dict[str, str]:
    return {
        # Despite its name this holds on Linux too: listen on loopback, and look for no route to a public host.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Otherwise any user of this machine could run code in the cluster.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@contextmanager
def _leaving_no_process() -> Iterator[None]:
    """Stopped soon after it starts, Ray orphans its agents. This process adopts them, so that it can end them."""
    import psutil

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    earlier = set(psutil.Process().children())
    try:
        yield
    finally:
        while left := set(psutil.Process().children()) - earlier:
            for child in left:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
                    child.wait()


def _start(ray: Any, scratch: str, options: dict[str, Any]) -> None:
    # Even with the dashboard and usage statistics off, Ray's API server asks three clouds' metadata services
    # who they are. No setting stops that, so the server is left out. A count of TPUs stops another such query.
    with (
        exits.uninterrupted(),  # a half-started Ray can crash as it shuts down
        mock.patch("ray._private.services.start_api_server", return_value=(None, None)),
        # With Ray Serve's libraries installed, each node's agent would also open ports for jobs and logs.
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
        # In case Ray was imported before its variable was set.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        private = {"_temp_dir": scratch, "_system_config": {"enable_metrics_collection": False}}
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **private, **options)


@contextmanager
def ray_cluster() -> Iterator[Any]:
    """Gives the `ray` module, connected."""
    address = os.environ.get("RAY_ADDRESS", "")
    joins = address not in ("", "local")
    quiet = {} if console.verbose else {"RAY_BACKEND_LOG_LEVEL": "fatal"}
    with mock.patch.dict(os.environ, _NO_REPORTS | quiet | ({} if joins else _private())), ExitStack() as stack:
        try:
            import ray.data
        except ImportError as error:
            raise BertfuseError(f"--ray needs Ray ({error}): `pip install '.[ray]'` in the checkout adds it") from error
        level = logging.INFO if console.verbose else logging.CRITICAL
        logging.getLogger("ray.data").setLevel(level)
        options = {"logging_level": level, "log_to_driver": console.verbose}
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir=os.environ.get("RAY_TMPDIR")))
        stack.enter_context(redirect_stdout(sys.stderr))  # where Ray tells of a dead worker
        stack.enter_context(_leaving_no_process())
        stack.callback(ray.shutdown)
        try:
            if joins:
                ray.init(address, **options)
            else:
                _start(ray, scratch, options)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            what = f"join the Ray cluster at RAY_ADDRESS={address}" if joins else "start a Ray cluster"
            raise BertfuseError(f"cannot {what}: {first_line(error)}") from error
        yield ray
