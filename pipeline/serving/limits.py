"""What one request may hold, and how much the server takes on at once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    requests: int = 512  # that are waiting or running
    held_bytes: int = 64 << 20  # of those requests' bodies, and of the bodies that are arriving
    body_bytes: int = 4 << 20
    body_seconds: float = 30  # for a body to arrive
    texts: int = 2048  # in a request
    per_token_texts: int = 32  # in a request for each token's vector, which is hundreds of times as large
    characters: int = 4 << 20  # of a request's texts. A query counts once for each of its documents.
