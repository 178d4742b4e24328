"""Prometheus metrics, under text-embeddings-inference's names so that its dashboards keep working."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

_SECONDS = [0.00025 * 2**power for power in range(18)]
_COUNTS = [2**power for power in range(19)]
_COUNTERS = (b"te_request_count", b"te_request_success", b"te_request_failure")


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("te_request_count", "Requests with texts.", ["method"], registry=registry)
        self.successes = Counter("te_request_success", "Requests answered.", ["method"], registry=registry)
        self.failures = Counter("te_request_failure", "Requests refused or failed.", ["err"], registry=registry)
        self.cut_texts = Counter("bertfuse_truncated_texts", "Texts cut at the model's length.", registry=registry)
        self.queue_size = Gauge("te_queue_size", "Texts that wait for a batch.", registry=registry)

        def histogram(name: str, text: str, buckets: list[float] | list[int]) -> Histogram:
            return Histogram(name, text, buckets=buckets, registry=registry)

        self.duration = histogram("te_request_duration", "Seconds from a request to its answer.", _SECONDS)
        self.queue_duration = histogram("te_request_queue_duration", "Seconds that a request waited.", _SECONDS)
        self.batch_size = histogram("te_batch_next_size", "Texts in a batch.", _COUNTS)
        self.batch_tokens = histogram("te_batch_next_tokens", "Tokens in a batch.", _COUNTS)

    def as_text(self) -> bytes:
        text = generate_latest(self._registry)
        for name in _COUNTERS:  # this library adds an ending to a counter's name, and the Rust one does not
            text = text.replace(name + b"_total", name)
        return text
