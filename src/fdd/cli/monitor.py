"""`fdd monitor`."""

import json
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from threading import Event
from typing import Annotated

from typer import Argument, Exit, Option

from fdd.cli import options
from fdd.errors import SettingError


def monitor(
    urls: Annotated[list[str] | None, Argument(help="The URLs of RTSP or HTTP streams.")] = None,
    config: Annotated[
        Path | None, Option(help="A TOML file that lists cameras, each with a URL, a name and conditions to ignore.")
    ] = None,
    duration: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            callback=options.validate_seconds,
            help="Stop after this time. Default: run until interrupted.",
        ),
    ] = None,
    interval: options.Interval = 2.0,
    timeout: Annotated[
        float,
        Option(
            metavar="SECONDS", callback=options.validate_seconds, help="Reconnect after this time without video data."
        ),
    ] = 10.0,
    ignore: options.IgnoredConditions = None,
    metrics_port: Annotated[int | None, Option(min=1, max=65535, help="Serve Prometheus metrics on this port.")] = None,
    metrics_host: Annotated[str, Option(help="The address that the metrics server binds to.")] = "127.0.0.1",
    weights: options.Weights = None,
    device: options.Device = "auto",
) -> None:
    """Monitor live cameras, and print a JSON line whenever a condition starts or ends."""
    from fdd.monitoring.cameras import load_cameras
    from fdd.monitoring.conditions import parse_conditions
    from fdd.monitoring.metrics import CameraMetrics
    from fdd.monitoring.monitor import monitor_cameras
    from fdd.restorer import Restorer

    cameras, errors = load_cameras(urls or (), config, parse_conditions(ignore or ()))
    for message in errors:
        print(f"error: {message}", file=sys.stderr)
    if not cameras:
        raise SettingError("no camera to monitor; pass a URL, or --config with a [[camera]] table")
    metrics = CameraMetrics()
    restorer = Restorer(weights=weights, device=device)
    stop_requested = Event()
    with ExitStack() as stack:
        # Stopping sets a flag instead of raising, so that the events already detected are still printed.
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(stop_signal, lambda *_: stop_requested.set())
            stack.callback(signal.signal, stop_signal, previous_handler)
        if metrics_port is not None:
            stack.enter_context(metrics.serve(metrics_host, metrics_port))
        print(f"monitoring {len(cameras)} camera(s), one sample every {interval:g} s", file=sys.stderr)
        events = monitor_cameras(
            cameras,
            restorer.analyze,
            metrics,
            interval=interval,
            timeout=timeout,
            duration=duration,
            is_stop_requested=stop_requested.is_set,
        )
        for live_event in stack.enter_context(closing(events)):
            record = asdict(live_event.event) | {"time": live_event.time.isoformat(timespec="milliseconds")}
            print(json.dumps(record), flush=True)
            if live_event.cause:
                print(f"{live_event.event.condition}: {live_event.event.source}: {live_event.cause}", file=sys.stderr)
    if errors:
        raise Exit(1)
