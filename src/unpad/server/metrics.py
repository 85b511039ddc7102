"""What /metrics reports, in Prometheus' format."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from unpad.decoding.results import Result
from unpad.frontend.events import End
from unpad.llm import LLM
from unpad.server.load import Load
from unpad.server.settings import ServerSettings

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180, 600)

# name: (field of Stats, help)
_COUNTERS = {
    "steps": ("steps", "Steps that the model has run"),
    "computed_tokens": ("tokens_computed", "Tokens that went through the model"),
    "cached_tokens": ("cached_tokens", "Prompt tokens that were hits in the prefix cache"),
    "drafted_tokens": ("drafted", "Draft tokens that were verified"),
    "accepted_tokens": ("accepted", "Draft tokens that were accepted"),
    "preemptions": ("preemptions", "Times that a request gave up its memory to another"),
}
_GAUGES = {
    "requests_running": ("running", "Prompts that the engine is working on"),
    "requests_waiting": ("waiting", "Prompts in the queue"),
    "cache_live_bytes": ("live_bytes", "KV cache held by requests"),
    "cache_prefix_bytes": ("cached_bytes", "KV cache held by the prefix cache"),
}
# These come for each model too, as unpad_model_NAME{model="..."}.
_BY_MODEL = ("steps", "computed_tokens", "cached_tokens", "requests_running", "requests_waiting")


class Metrics(Collector):
    """The totals cover all the models."""

    def __init__(self, llms: LLM | Mapping[str, LLM], load: Load | None = None) -> None:
        self._llms = llms if isinstance(llms, Mapping) else {"": llms}
        self._load = load or Load(ServerSettings(""))
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"unpad_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str) -> prometheus.Histogram:
            name = f"unpad_{name}_seconds"
            return prometheus.Histogram(name, text, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Ended requests; 499 is a client that left", "status")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of answered requests")
        self._completion_tokens = counter("completion_tokens", "New tokens of answered requests")
        self.prepare = seconds("prepare", "Parsing, tokenizing and compiling, with their queue")
        self._first_token = seconds("time_to_first_token", "From a request's arrival")
        self._per_token = seconds("time_per_token", "A request's mean, after its first token")

    def collect(self) -> Iterator[Metric]:
        stats = {model: llm.stats for model, llm in self._llms.items()}
        for family, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (field, text) in table.items():
                yield family(
                    f"unpad_{name}", text, sum(getattr(it, field) for it in stats.values())
                )
                if name in _BY_MODEL:
                    each = family(f"unpad_model_{name}", text, labels=["model"])
                    for model, own in stats.items():
                        label = model.encode(
                            errors="replace"
                        ).decode()  # a folder may have any name
                        each.add_metric([label], getattr(own, field))
                    yield each
        capacity = sum(llm.plan.cache for llm in self._llms.values())
        yield GaugeMetricFamily("unpad_cache_capacity_bytes", "Size of the KV cache", capacity)
        load = self._load
        yield GaugeMetricFamily(
            "unpad_requests_preparing", "Requests being prepared, or queued for it", load.preparing
        )
        yield GaugeMetricFamily(
            "unpad_requests_held_bytes", "Estimated memory of large requests", load.held_bytes
        )
        yield CounterMetricFamily(
            "unpad_dropped_connections", "Idle or stalled, and closed", load.dropped_connections
        )

    def observe(self, end: End[Any], result: object, arrived_at: float) -> None:
        self._prompt_tokens.inc(len(end.request.prompt.ids))
        if not isinstance(result, Result):
            return
        self._completion_tokens.inc(result.usage.completion_tokens)
        if first := end.outcome.first_token_at:
            self._first_token.observe(first - arrived_at)
            if later := max(len(output.token_ids) for output in result.outputs) - 1:
                self._per_token.observe((time.perf_counter() - first) / later)

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)
