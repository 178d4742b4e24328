"""The serve command: a model answers over HTTP, from this process or from Ray Serve."""

import os
from dataclasses import replace

from pipeline.console import say
from pipeline.plugins.errors import BertfuseError
from pipeline.serving import server
from pipeline.serving.app import Service, digest_of
from pipeline.serving.compiled import runnable
from pipeline.serving.limits import Limits
from pipeline.serving.model import served_model


def _api_key(given: str | None) -> str | None:
    """An empty one is more likely an unset shell variable than a wish for none."""
    keys = (given, os.environ.get("BERTFUSE_API_KEY"), os.environ.get("API_KEY"))
    key = next((each.strip() for each in keys if each is not None), None)
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise BertfuseError(
            "the API key from --api-key, BERTFUSE_API_KEY or API_KEY is empty or not plain ASCII: "
            "give another, or leave it unset for none"
        )
    return key


def serve(
    model: str, host: str, port: int, api_key: str | None, requests: int | None, on_ray: bool, workers: int | None
) -> None:
    if workers and not on_ray:
        raise BertfuseError("--workers goes with --ray")
    key_digest = digest_of(_api_key(api_key))
    limits = replace(Limits(), requests=requests) if requests else Limits()
    with server.listening(host, port) as listener:
        address, path = listener.getsockname()[:2], runnable(model)
        if on_ray:
            from pipeline.deploy.ray_serve import serve_on_ray

            listener.close()
            serve_on_ray(path, model, address, limits, key_digest, workers)
            return
        with served_model(path, model) as served:
            say(f"Running on {served.runs_on}.")
            server.announce(model, address, key_digest is not None)
            server.run(Service(served, limits, key_digest), listener)
