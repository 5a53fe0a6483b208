"""The Prometheus metrics of `fdd monitor`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from fdd.errors import SettingError, import_optional
from fdd.monitoring.conditions import ALL_CONDITIONS, get_status


class CameraMetrics:
    """A registry of per-camera metrics. Its methods are thread-safe."""

    def __init__(self) -> None:
        self._client = client = import_optional("prometheus_client", "monitor")
        self.registry = client.CollectorRegistry()
        client.ProcessCollector(registry=self.registry)
        options = {"labelnames": ["source"], "namespace": "fdd_camera", "registry": self.registry}
        self._status = client.Gauge("status", "0 if ok, 1 if degraded, 2 if failed.", **options)
        self._condition = client.Gauge(
            "condition", "1 while the condition is active.", **options | {"labelnames": ["source", "condition"]}
        )
        self._degradation_score = client.Gauge(
            "damage", "The latest sample's degradation score, from 0 to 1.", **options
        )
        self._sample_time = client.Gauge("last_sample_timestamp_seconds", "Unix time of the latest sample.", **options)
        self._samples = client.Counter("samples", "Frames analyzed.", **options)
        self._failures = client.Counter("connection_failures", "Connections that failed or stalled.", **options)

    def add_camera(self, source: str) -> None:
        """Create a camera's counters at zero. It has no status until its first sample or failure."""
        for metric in (self._sample_time, self._samples, self._failures):
            metric.labels(source)

    def record_conditions(self, source: str, active: Collection[str]) -> None:
        """Set the status and every condition's gauge."""
        for condition in ALL_CONDITIONS:
            self._condition.labels(source, condition).set(condition in active)
        self._status.labels(source).set(get_status(active))

    def record_sample(self, source: str, degradation_score: float) -> None:
        """Count an analyzed frame."""
        self._degradation_score.labels(source).set(degradation_score)
        self._sample_time.labels(source).set_to_current_time()
        self._samples.labels(source).inc()

    def record_failure(self, source: str) -> None:
        """Count a connection failure."""
        self._failures.labels(source).inc()

    @contextmanager
    def serve(self, host: str, port: int) -> Iterator[None]:
        """Serve the metrics over HTTP within the block. Raises `SettingError` if the address cannot be bound."""
        try:
            server, _ = self._client.start_http_server(port, host, self.registry)
        except OSError as error:
            raise SettingError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from error
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()
