"""Why a request gets no answer, in the error shape of the API that it came through."""

import enum
import uuid
from typing import Any

from pipeline.plugins.errors import BertfuseError


class Reason(enum.Enum):
    """The status and the error type, as text-embeddings-inference has them."""

    MALFORMED = 400, "Validation"
    EMPTY = 400, "Empty"
    UNAUTHORIZED = 401, "Validation"
    NOT_FOUND = 404, "Validation"
    METHOD = 405, "Validation"
    TIMEOUT = 408, "Validation"
    TOO_LARGE = 413, "Validation"
    INVALID = 422, "Validation"
    BACKEND = 424, "Backend"
    OVERLOADED = 429, "Overloaded"
    ABANDONED = 499, "Validation"
    INTERNAL = 500, "Backend"
    UNHEALTHY = 503, "Unhealthy"


_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refused(BertfuseError):
    """Its message may quote the request, so it goes to the client and never to a log."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def shaped_for(self, path: str) -> tuple[int, dict[str, Any]]:
        status, error_type = self.reason.value
        if path in ("/v1/embeddings", "/embeddings", "/v1/models"):
            status = 400 if status == 422 else status
            kind = _OPENAI_TYPES.get(status, "invalid_request_error")
            code = "invalid_api_key" if self.reason is Reason.UNAUTHORIZED else None
            return status, {"error": {"message": str(self), "type": kind, "param": None, "code": code}}
        if path == "/v2/rerank":
            return status, {"id": str(uuid.uuid4()), "message": str(self)}
        return status, {"error": str(self), "error_type": error_type}
