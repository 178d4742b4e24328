"""The ASGI application: the API key, the limits, and the routes that describe the server."""

import asyncio
import hashlib
import hmac
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import orjson
from starlette import routing
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from pipeline import __version__
from pipeline.artifact.record import Task
from pipeline.serving.batcher import Batcher, unexpected
from pipeline.serving.limits import Limits
from pipeline.serving.metrics import Metrics
from pipeline.serving.model import Input, Options, Output, Results, ServedModel
from pipeline.serving.refusals import Reason, Refused
from pipeline.serving.routes import ROUTES, paths_for
from pipeline.text.examples import MAX_CHARACTERS

_PATIENCE_SECONDS = 0.5  # that a request waits before we watch whether its client is still there
_ERROR_HEADERS = {Reason.OVERLOADED: {"retry-after": "1"}, Reason.UNAUTHORIZED: {"www-authenticate": "Bearer"}}
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
Handler = Callable[[Request], Awaitable[Response]]


def digest_of(api_key: str | None) -> bytes | None:
    """Keys are compared by digest, which takes the same time whatever their lengths."""
    return None if api_key is None else hashlib.sha256(api_key.encode()).digest()


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY), status, headers, "application/json")


def _parsed(body: bytes, schema: type) -> Any:
    try:
        return msgspec.json.decode(body, type=schema)
    except msgspec.ValidationError as error:
        raise Refused(Reason.INVALID, f"{error!s:.300}") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refused(Reason.MALFORMED, f"the body is not JSON in UTF-8: {error!s:.300}") from None


def _size_within(limits: Limits, inputs: Sequence[Input], options: Options) -> int:
    """In characters, or in token ids."""
    if not inputs:
        raise Refused(Reason.EMPTY, "the request has no texts")
    if len(inputs) > (most := limits.per_token_texts if options.output is Output.TOKENS else limits.texts):
        raise Refused(Reason.TOO_LARGE, f"the request has {len(inputs):,} texts, and the limit is {most:,}: split it")
    parts: Any = inputs if options.are_ids else itertools.chain.from_iterable(inputs)
    sizes = list(map(len, parts))
    if max(sizes) > MAX_CHARACTERS:
        raise Refused(Reason.TOO_LARGE, f"a text has {max(sizes):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if (size := sum(sizes)) > limits.characters:
        raise Refused(
            Reason.TOO_LARGE,
            f"the texts have {size:,} characters, counting a query once for each document, "
            f"and the limit is {limits.characters:,}: split the request",
        )
    return size


@dataclass
class _Call:
    service: "Service"
    model: ServedModel
    request: Request
    results: Results | None = None
    _watch: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def _watch_client(self, future: asyncio.Future[Results]) -> None:
        """Once the body is read, the only message left to receive says that the client has gone."""

        async def watch() -> None:
            await self.request.receive()
            if not future.done():
                future.set_exception(ClientDisconnect())
                self.service.batcher.forget_abandoned()

        self._watch = asyncio.create_task(watch())

    async def ask(self, inputs: Sequence[Input], options: Options, truncate: bool | None = None) -> Results:
        service = self.service
        size = _size_within(service.limits, inputs, options)
        service.metrics.requests.labels(_method(len(inputs))).inc()
        future = service.batcher.submit(inputs, options, size)
        self._watch = future.get_loop().call_later(_PATIENCE_SECONDS, self._watch_client, future)
        try:
            self.results = results = await future
        finally:
            self._watch.cancel()
        if truncate is False and any(results.cut):
            index = results.cut.index(True)
            message = f"the input at index {index} has more than {results.tokens[index]} tokens, and truncate is false"
            raise Refused(Reason.INVALID, message)
        return results


def _method(texts: int) -> str:
    return "single" if texts == 1 else "batch"


class Service:
    def __init__(self, model: ServedModel, limits: Limits, key_digest: bytes | None = None) -> None:
        self.model, self.limits, self.metrics, self._key_digest = model, limits, Metrics(), key_digest
        self.batcher, self._paths = Batcher(model, self.metrics), paths_for(model)
        self._requests = self._held_bytes = 0

    def _refusal(self, request: Request, refused: Refused) -> Response:
        self.metrics.failures.labels(refused.reason.name.lower()).inc()
        status, content = refused.shaped_for(request.scope["path"])
        return _json(content, status, _ERROR_HEADERS.get(refused.reason))

    def _require_key(self, request: Request) -> None:
        if self._key_digest is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            given = hashlib.sha256(key.strip().encode("latin-1")).digest()
            if not hmac.compare_digest(given, self._key_digest) or scheme.lower() != "bearer":
                raise Refused(Reason.UNAUTHORIZED, "send the server's API key, as the header Authorization: Bearer KEY")

    def _guarded(self, handler: Handler, public: bool = False) -> Handler:
        async def guarded(request: Request) -> Response:
            try:
                if not public:
                    self._require_key(request)
                return await handler(request)
            except Refused as refused:
                return self._refusal(request, refused.with_traceback(None))  # which would keep the body in a cycle
            except ClientDisconnect:
                return self._refusal(request, Refused(Reason.ABANDONED, "the client left"))
            except Exception as error:
                return self._refusal(request, unexpected(error))

        return guarded

    def _require_room(self, body_bytes: int, more_bytes: int) -> None:
        limits = self.limits
        if body_bytes > limits.body_bytes:
            raise Refused(Reason.TOO_LARGE, f"the body is over the limit of {limits.body_bytes:,} bytes: split it")
        if self._requests >= limits.requests or self._held_bytes + more_bytes > limits.held_bytes:
            raise Refused(Reason.OVERLOADED, "the server's queue is full: try again shortly")

    async def _body(self, request: Request) -> bytes:
        """A body that is arriving counts by its bytes alone, so slow senders take no places in the queue."""
        declared, chunks, size = int(request.headers.get("content-length", 0)), [], 0
        self._require_room(declared, declared)
        try:
            async with asyncio.timeout(self.limits.body_seconds):
                async for chunk in request.stream():
                    self._require_room(size + len(chunk), len(chunk))
                    chunks.append(chunk)
                    size += len(chunk)
                    self._held_bytes += len(chunk)
        except TimeoutError:
            raise Refused(Reason.TIMEOUT, f"the body took over {self.limits.body_seconds:g} s to arrive") from None
        finally:
            self._held_bytes -= size
        return b"".join(chunks)

    def _answering(self, path: str) -> Handler:
        route, task = ROUTES[path], self.model.record.task

        async def answer(request: Request) -> Response:
            start = time.perf_counter()
            if path not in self._paths:
                raise Refused(Reason.BACKEND, f"this is a model for {task.value}: use {', '.join(self._paths)}")
            body, call = await self._body(request), _Call(self, self.model, request)
            size, fields = len(body), _parsed(body, route.schema)
            del body
            self._requests, self._held_bytes = self._requests + 1, self._held_bytes + size
            try:
                content = await route.answer(call, fields)
            finally:
                self._requests, self._held_bytes = self._requests - 1, self._held_bytes - size
            assert call.results
            tokens, cut = call.results.tokens, sum(call.results.cut)
            response = _json(content, headers={"x-compute-tokens": str(sum(tokens)), "x-truncated-texts": str(cut)})
            self.metrics.cut_texts.inc(cut)
            self.metrics.successes.labels(_method(len(tokens))).inc()
            self.metrics.duration.observe(time.perf_counter() - start)
            return response

        return answer

    async def require_health(self) -> None:
        """After a failure, a trial tells a broken model from a request that it could not take."""
        if self.batcher.failing:
            try:
                await self.batcher.submit(*self.model.trial(), 0)
            except Refused as refused:
                raise Refused(Reason.UNHEALTHY, "the model is failing: see the server's log") from refused

    async def _health(self, _: Request) -> Response:
        await self.require_health()
        return Response()

    async def _metrics(self, _: Request) -> Response:
        return Response(self.metrics.as_text(), media_type="text/plain; version=0.0.4")

    async def _models(self, _: Request) -> Response:
        model = {"id": self.model.name, "object": "model", "created": 0, "owned_by": "bertfuse"}
        return _json({"object": "list", "data": [model]})

    async def _info(self, _: Request) -> Response:
        model, task = self.model, self.model.record.task
        labels = list(enumerate(model.record.labels))
        names = {"id2label": {str(i): label for i, label in labels}, "label2id": {label: i for i, label in labels}}
        pooling = {Task.EMBEDDING: "model", Task.SPARSE: "splade", Task.MULTI_VECTOR: "none"}.get(task)
        classifier = "reranker" if task is Task.SCORE else "classifier"
        return _json(
            {
                "model_id": model.name,
                "model_sha": None,
                "model_dtype": _DTYPES.get(model.precision, model.precision),
                "served_model_name": model.name,
                "model_type": {"embedding": {"pooling": pooling}} if pooling else {classifier: names},
                "max_concurrent_requests": self.limits.requests,
                "max_input_length": model.longest,
                "max_batch_tokens": model.pace.batch_tokens,
                "max_batch_requests": None,
                "max_client_batch_size": self.limits.texts,
                "auto_truncate": True,
                "tokenization_workers": model.pace.threads,
                "version": __version__,
                "sha": None,
                "docker_label": None,
                "runs_on": model.runs_on,
            }
        )

    async def _no_route(self, request: Request, error: Any) -> Response:
        reason = Reason.METHOD if error.status_code == 405 else Reason.NOT_FOUND
        paths = ", ".join(self._paths)
        response = self._refusal(request, Refused(reason, f"POST to {paths}, or GET /info, /health or /metrics"))
        response.headers.update(error.headers or {})
        return response

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        self.batcher.close()

    def application(self) -> Starlette:
        posts = {path: path for path in ROUTES} | {"/": self._paths[0]}
        public = {"/health": self._health, "/ping": self._health, "/": self._health, "/metrics": self._metrics}
        private = {"/info": self._info, "/v1/models": self._models}
        routes = [
            *(routing.Route(path, self._guarded(self._answering(to)), methods=["POST"]) for path, to in posts.items()),
            *(
                routing.Route(path, self._guarded(handler, path in public))
                for path, handler in (public | private).items()
            ),
        ]
        handlers: dict[Any, Any] = {404: self._no_route, 405: self._no_route}
        return Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)
