"""Monitoring live cameras concurrently, as one stream of events."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread

from fdd.monitoring.cameras import Camera
from fdd.monitoring.connection import StreamConnection, StreamError
from fdd.monitoring.detection import Analyzer, ConditionDetector
from fdd.monitoring.events import ConditionTracker, Event
from fdd.monitoring.metrics import CameraMetrics

RECEIVER_JOIN_SECONDS = 1.0
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class LiveEvent:
    """An event, its time in UTC, and for the start of `disconnected` or `corrupt` its cause."""

    event: Event
    time: datetime
    cause: str


def monitor_cameras(
    cameras: Sequence[Camera],
    analyze: Analyzer,
    metrics: CameraMetrics,
    *,
    interval: float,
    timeout: float,
    duration: float | None = None,
    is_stop_requested: Callable[[], bool] = lambda: False,
) -> Generator[LiveEvent, None, None]:
    """Yield the cameras' events for `duration` seconds, or until `is_stop_requested` or the iterator is closed.

    Each camera has a receiver thread and a sampler thread, so an unresponsive camera delays no other. `analyze` runs
    on a single thread, since PyTorch creates a thread pool for every thread that calls it.
    """
    deadline = time.monotonic() + (math.inf if duration is None else duration)
    queue: SimpleQueue[LiveEvent | Exception] = SimpleQueue()
    connections = [StreamConnection(camera.url, interval, timeout) for camera in cameras]
    receivers, samplers = [], []
    with ThreadPoolExecutor(1) as executor:
        try:
            for camera, connection in zip(cameras, connections, strict=True):
                metrics.add_camera(camera.name)
                detector = ConditionDetector(lambda pixels: executor.submit(analyze, pixels).result(), camera.ignored)
                receivers.append(_start_thread(connection.receive_packets, queue.put))
                track_camera = partial(_track_camera, camera, connection, detector, metrics, queue.put)
                samplers.append(_start_thread(track_camera, queue.put))
            while time.monotonic() < deadline and not is_stop_requested():
                with suppress(Empty):
                    yield _unwrap_event(queue.get(timeout=POLL_SECONDS))
        finally:
            for connection in connections:
                connection.close()
            for sampler in samplers:
                sampler.join()
            join_deadline = time.monotonic() + RECEIVER_JOIN_SECONDS
            for receiver in receivers:
                receiver.join(max(0, join_deadline - time.monotonic()))
    while not queue.empty():
        yield _unwrap_event(queue.get())


def _unwrap_event(item: LiveEvent | Exception) -> LiveEvent:
    if isinstance(item, Exception):
        raise item
    return item


def _start_thread(target: Callable[[], None], report_error: Callable[[Exception], None]) -> Thread:
    """Start a daemon thread whose exception stops the monitor, so that no camera goes unmonitored silently."""

    def run_target() -> None:
        try:
            target()
        except Exception as error:
            report_error(error)

    thread = Thread(target=run_target, daemon=True)
    thread.start()
    return thread


def _track_camera(
    camera: Camera,
    connection: StreamConnection,
    detector: ConditionDetector,
    metrics: CameraMetrics,
    emit_event: Callable[[LiveEvent], None],
) -> None:
    tracker = ConditionTracker(camera.name)
    first_frame_time = math.inf
    while True:
        try:
            if (sample := connection.read_sample()) is None:
                return
        except StreamError as error:
            metrics.record_failure(camera.name)
            events = tracker.update(time.monotonic(), {"disconnected": "disconnected" not in camera.ignored})
            cause = str(error)
        else:
            first_frame_time = min(first_frame_time, sample.seconds)
            observation = detector.observe(sample)
            events = tracker.update(sample.seconds, observation.detections)
            cause = sample.error
            if observation.degradation_score is not None:
                metrics.record_sample(camera.name, observation.degradation_score)
            del sample  # frees the frame while waiting for the next one
        metrics.record_conditions(camera.name, tracker.active)
        for event in events:
            utc_time = datetime.now(UTC) - timedelta(seconds=time.monotonic() - event.seconds)
            has_cause = event.state == "start" and event.condition in ("disconnected", "corrupt")
            seconds = round(max(0.0, event.seconds - first_frame_time), 3)
            emit_event(LiveEvent(replace(event, seconds=seconds), utc_time, cause if has_cause else ""))
