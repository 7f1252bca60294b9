"""What /metrics shows."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from wenxin_appzoo.serving.engine import Engine
from wenxin_appzoo.serving.prefix_cache import PrefixCache

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, engine: Engine[Any]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "wenxin", "registry": self.registry}
        timed = {"buckets": _SECONDS, **ours}
        self._requests = Counter("requests", "Requests answered.", ["route", "status"], **ours)
        self._seconds = Histogram("request_seconds", "Request latency.", **timed)
        self.first_token = Histogram("first_token_seconds", "Time to first token.", **timed)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of accepted requests.", **ours)
        self.generated_tokens = Counter("generated_tokens", "Tokens of replies.", **ours)
        self.drafted_tokens = Counter("drafted_tokens", "Guessed by prompt lookup.", **ours)
        self.accepted_tokens = Counter("accepted_tokens", "Drafted, and right.", **ours)
        Gauge("running", "Batch slots in use.", **ours).set_function(lambda: len(engine.running))
        Gauge("waiting", "The queue's length.", **ours).set_function(lambda: len(engine.waiting))

    def watch_prefixes(self, cache: PrefixCache) -> None:
        ours: dict[str, Any] = {"namespace": "wenxin", "registry": self.registry}
        Gauge("prefix_cache_bytes", "The prefix cache.", **ours).set_function(lambda: cache.bytes)

    def count(self, route: str, status: int, arrival: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.observe(time.perf_counter() - arrival)
