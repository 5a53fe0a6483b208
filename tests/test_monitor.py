"""`fdd monitor`, against servers that the tests start on loopback. Tests wait for states, never for fixed times."""

import io
import json
import os
import re
import shutil
import signal
import socket
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from threading import Thread
from unittest.mock import MagicMock
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

import av
import numpy as np
import psutil
import pytest
import yaml
from conftest import ROOT
from fake_cameras import add_sensor_noise, analyze_brightness, fake_analyzer, load_scene, write_video  # noqa: F401
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from rtsp_server import PASSWORD, TIMEOUT_SECONDS, find_unused_port, publish_video, run_rtsp_server, wait_until

from fdd.errors import SettingError
from fdd.monitoring import connection
from fdd.monitoring.cameras import Camera, load_cameras
from fdd.monitoring.conditions import FAILURE_CONDITIONS
from fdd.monitoring.connection import StreamConnection, StreamError
from fdd.monitoring.metrics import CameraMetrics
from fdd.monitoring.monitor import monitor_cameras

pytestmark = pytest.mark.usefixtures("fake_backend")


@pytest.fixture(scope="module")
def rtsp_server(tmp_path_factory):
    if (executable := shutil.which("mediamtx")) is None:
        pytest.skip("needs mediamtx on the PATH; .ci/run installs it from conda-forge")
    with run_rtsp_server(executable, tmp_path_factory.mktemp("mediamtx")) as server:
        yield server


@pytest.fixture(scope="module")
def dark_video(tmp_path_factory):
    frames = add_sensor_noise([load_scene() / 4] * 20)
    return write_video(tmp_path_factory.mktemp("video") / "dark.mp4", frames, g=2, bf=0, crf=15)


@pytest.fixture
def refusing_url():
    """A port that is bound, so that no other process takes it, but does not listen."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"rtsp://admin:{PASSWORD}@127.0.0.1:{bound.getsockname()[1]}/live"


@pytest.fixture
def silent_url():
    """A server that accepts connections and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"rtsp://127.0.0.1:{server.getsockname()[1]}/live"


@contextmanager
def serve_mjpeg(frames):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
            with suppress(OSError):
                for frame in cycle(frames):
                    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG")
                    header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
                    self.wfile.write(header + file.getvalue() + b"\r\n")
                    time.sleep(0.04)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/video"
        finally:
            server.shutdown()


@pytest.fixture(params=["mjpeg", pytest.param("rtsp", marks=pytest.mark.slow)])
def dark_camera_url(request):
    if request.param == "mjpeg":
        with serve_mjpeg(add_sensor_noise([load_scene() / 4] * 50)) as url:
            yield url
    else:
        url = f"{request.getfixturevalue('rtsp_server')[0]}/dark"
        with publish_video(request.getfixturevalue("dark_video"), url):
            yield url


def start_monitor(urls, timeout=TIMEOUT_SECONDS, analyze=analyze_brightness):
    cameras = [Camera(name, url) for name, url in urls.items()]
    return monitor_cameras(
        cameras, analyze, CameraMetrics(), interval=0.1, timeout=timeout, duration=2 * TIMEOUT_SECONDS
    )


def wait_for_event(events, condition, state):
    return next(live for live in events if (live.event.condition, live.event.state) == (condition, state))


@pytest.mark.slow
def test_rtsp_server_listens_on_loopback_only(rtsp_server):
    assert {entry.laddr.ip for entry in psutil.Process(rtsp_server[1].pid).net_connections()} == {"127.0.0.1"}


@pytest.mark.slow
def test_rtsp_camera_recovers_from_absence_stall_and_restart(rtsp_server, dark_video, monkeypatch):
    monkeypatch.setattr(connection, "MIN_RETRY_SECONDS", 0.1)
    monkeypatch.setattr(connection, "MAX_RETRY_SECONDS", 0.2)
    url = f"{rtsp_server[0]}/restarting"
    events = start_monitor({"gate": url}, timeout=3)
    assert wait_for_event(events, "disconnected", "start").event.seconds == 0
    with publish_video(dark_video, url) as stalled:
        wait_for_event(events, "disconnected", "end")
        wait_for_event(events, "low_light", "start")
        stalled.set()
        assert "timeout of 3 s" in wait_for_event(events, "disconnected", "start").cause
        stalled.clear()
        wait_for_event(events, "disconnected", "end")
    wait_for_event(events, "disconnected", "start")
    with publish_video(dark_video, url):
        assert wait_for_event(events, "disconnected", "end").event.seconds > 3
        events.close()


def test_unresponsive_camera_does_not_delay_others(silent_url):
    with serve_mjpeg(add_sensor_noise([load_scene() / 4] * 50)) as url:
        events = start_monitor({"silent": silent_url, "yard": url})
        first = next(events).event
        events.close()
    assert (first.source, first.condition, first.state, first.seconds) == ("yard", "low_light", "start", 0)


def test_unresponsive_camera_times_out(silent_url):
    events = start_monitor({"silent": silent_url}, timeout=0.2)
    assert "timeout of 0.2 s" in wait_for_event(events, "disconnected", "start").cause
    events.close()


def test_analyzer_exception_stops_monitor():
    with serve_mjpeg([load_scene()]) as url, pytest.raises(RuntimeError, match="out of memory"):
        next(start_monitor({"yard": url}, analyze=MagicMock(side_effect=RuntimeError("out of memory"))))


@pytest.mark.usefixtures("fake_analyzer")
def test_command_prints_events_and_serves_metrics_without_password(run_fdd, dark_camera_url, refusing_url, tmp_path):
    port = find_unused_port()
    scrapes = [""]
    listeners = []
    name = 'gate "A"\\\n'
    (tmp_path / "cameras.toml").write_text(f'[[camera]]\nname = {json.dumps(name)}\nurl = "{dark_camera_url}"')

    def has_both_statuses():
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as response:
            scrapes.append(response.read().decode())
        return set(re.findall(r"^fdd_camera_status.* (\S+)$", scrapes[-1], re.MULTILINE)) == {"1.0", "2.0"}

    def scrape_and_terminate():
        wait_until(has_both_statuses)
        listeners.extend(entry.laddr for entry in psutil.Process().net_connections() if entry.status == "LISTEN")
        os.kill(os.getpid(), signal.SIGTERM)

    Thread(target=scrape_and_terminate).start()
    options = ("--interval", 0.1, "--metrics-port", port, "--duration", 2 * TIMEOUT_SECONDS)
    status, output = run_fdd("monitor", refusing_url, "--config", tmp_path / "cameras.toml", *options)
    assert status == 0
    assert PASSWORD not in output + scrapes[-1]
    assert ("127.0.0.1", port) in listeners
    events = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    redacted_url = refusing_url.replace(f"admin:{PASSWORD}@", "")
    assert {(event["source"], event["condition"]) for event in events} == {
        (redacted_url, "disconnected"),
        (name, "low_light"),
    }
    assert list(events[0]) == ["source", "seconds", "condition", "state", "time"]
    assert abs((datetime.now(UTC) - datetime.fromisoformat(events[0]["time"])).total_seconds()) < 600
    samples = [sample for family in text_string_to_metric_families(scrapes[-1]) for sample in family.samples]
    active = [sample.labels for sample in samples if sample.name == "fdd_camera_condition" and sample.value]
    assert {"source": name, "condition": "low_light"} in active
    rules = (ROOT / "examples/camera_alerts.yml").read_text()
    assert set(re.findall(r"fdd_camera\w+", rules)) <= {sample.name for sample in samples}


def test_alert_rule_lists_failure_conditions():
    rule = yaml.safe_load((ROOT / "examples/camera_alerts.yml").read_text())["groups"][0]["rules"][0]
    assert set(re.search(r'=~"(.*)"', rule["expr"])[1].split("|")) == FAILURE_CONDITIONS


@pytest.mark.usefixtures("fake_analyzer")
def test_invalid_camera_is_reported_and_others_continue(run_fdd, refusing_url):
    status, output = run_fdd("monitor", "camera.mp4", refusing_url, "--duration", 0.1)
    assert status == 1
    assert "error: URL 1: the URL must start with" in output
    assert "monitoring 1 camera" in output


def test_occupied_metrics_port_is_reported(run_fdd, refusing_url):
    with socket.create_server(("127.0.0.1", 0)) as server:
        status, output = run_fdd("monitor", refusing_url, "--metrics-port", server.getsockname()[1], "--duration", 1)
    assert status == 1
    assert "cannot serve metrics on 127.0.0.1" in output


def test_reconnection_backs_off_and_resets(monkeypatch):
    stream, delays = StreamConnection("", 1, 1), []
    monkeypatch.setattr(connection.random, "uniform", lambda low, high: high)
    stream._receive_until_end = MagicMock(side_effect=[*[StreamError("refused")] * 7, None, StreamError("refused")])
    stream._changed.wait_for = lambda predicate, delay: delays.append(delay) or (len(delays) == 9 and stream.close())
    stream.receive_packets()
    assert delays == [1, 2, 4, 8, 16, 30, 30, 1, 1]


@pytest.mark.parametrize("b_frame_count", [0, 3])
def test_slow_consumer_skips_to_latest_keyframe(tmp_path, monkeypatch, b_frame_count):
    frames = [np.full_like(load_scene(), 5 * index) for index in range(50)]
    path = write_video(tmp_path / "ramp.mp4", frames, g=10, bf=b_frame_count, sc_threshold=0)
    stream = StreamConnection("", 0.001, 1)

    def read_frame_index():
        sample = stream.read_sample()
        assert sample.error == ""
        return round(sample.pixels.mean() / 5)

    with av.open(path) as container:
        decoder, packets = stream._create_decoder(container.streams.video[0].codec_context), list(container.demux())
    assert all([stream._buffer_packet(decoder, packet) for packet in packets[:28]])  # noqa: C419
    assert len(stream._packets) == 8
    assert read_frame_index() == 20
    assert 25 <= read_frame_index() <= 27
    monkeypatch.setattr(connection, "MAX_BUFFERED_BYTES", 1)
    assert [stream._buffer_packet(decoder, packet) for packet in packets[40:42]] == [True, False]


@given(st.text(st.sampled_from('ab@:/?#&=%[] é"\\'), max_size=6), st.booleans())
@example("@a&pass=", False)
def test_password_appears_in_no_name_or_error(infix, is_escaped):
    password = f"HEAD{quote(infix, safe='') if is_escaped else infix}TAIL"
    urls = [f"rtsp://admin:{password}@127.0.0.1:554/live", f"admin:{password}@127.0.0.1"]
    if "&" not in password:
        urls += [f"http://127.0.0.1/video?usr=admin&pwd={password}", f"rtsp://127.0.0.1/user=a_password={password}"]
    cameras, errors = load_cameras(urls, None, frozenset())
    assert not re.search("HEAD|TAIL", repr((cameras, errors)))
    if is_escaped:
        assert (cameras[0].name, cameras[0].url, len(errors)) == ("rtsp://127.0.0.1:554/live", urls[0], 1)


def test_config_with_byte_order_mark_and_invalid_entries(tmp_path):
    lines = [
        '[[camera]]\nname = "gate"\nurl = " RTSP://127.0.0.1/1 "\nignore = ["moved"]',
        '[[camera]]\nname = "gate"\nurl = "rtsp://127.0.0.1/2"',
        '[[camera]]\nuri = "rtsp://127.0.0.1/3"',
        '[[camera]]\nurl = "rtsp://127.0.0.1/4"\nignore = ["fogg"]',
    ]
    (path := tmp_path / "cameras.toml").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    cameras, errors = load_cameras([], path, frozenset({"fog"}))
    assert cameras == [
        Camera("gate", "rtsp://127.0.0.1/1", frozenset({"moved", "fog"})),
        Camera("gate #2", "rtsp://127.0.0.1/2", frozenset({"fog"})),
    ]
    assert [error.removeprefix(f"{path}: ").split(";")[0] for error in errors] == [
        "camera 3: unknown key 'uri'",
        "camera 4: unknown condition 'fogg'",
    ]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(f"[[camera]]\nurl = rtsp://a:{PASSWORD}@b", "line 2"), ("[[cameras]]", "'cameras'"), ("[camera]", "'camera'")],
)
def test_malformed_config_is_rejected(tmp_path, content, expected_message):
    (path := tmp_path / "cameras.toml").write_text(content)
    with pytest.raises(SettingError, match=expected_message) as raised:
        load_cameras([], path, frozenset())
    assert PASSWORD not in str(raised.value)
