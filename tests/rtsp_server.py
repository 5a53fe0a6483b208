"""A mediamtx RTSP server on loopback, and a publisher that loops a video file to it in real time."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager
from itertools import cycle
from threading import Event, Thread

import av

PASSWORD = "hunter2"
TIMEOUT_SECONDS = 60


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"{predicate} is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.02)


def find_unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_rtsp_server(executable, directory):
    """Yield the base URL, with credentials, and the process."""
    port = find_unused_port()
    # By default mediamtx listens on every interface, with five protocols and UDP.
    config = dict.fromkeys(["rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"], False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "logLevel": "error",
        "readTimeout": f"{TIMEOUT_SECONDS}s",
        "authInternalUsers": [
            {"user": "admin", "pass": PASSWORD, "permissions": [{"action": "publish"}, {"action": "read"}]}
        ],
        "paths": {"all_others": {}},
    }
    (directory / "mediamtx.yml").write_text(json.dumps(config))
    with subprocess.Popen([executable, "mediamtx.yml"], cwd=directory) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield f"rtsp://admin:{PASSWORD}@127.0.0.1:{port}", process
        finally:
            process.kill()


@contextmanager
def publish_video(path, url):
    """Publish a video without B-frames. Yield an event that, while set, stalls the stream without closing it."""
    stalled, stopped = Event(), Event()
    with av.open(path) as reader, av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as writer:
        template = reader.streams.video[0]
        stream = writer.add_stream_from_template(template)
        frame_period = 1 / template.average_rate
        payloads = [(bytes(packet), packet.is_keyframe) for packet in reader.demux(template) if packet.size]
        writer.start_encoding()

        def send_packets():
            start_time = time.monotonic()
            for index, (payload, is_keyframe) in enumerate(cycle(payloads)):
                if stopped.wait(start_time + index * frame_period - time.monotonic()):
                    return
                packet = av.Packet(payload)
                packet.stream, packet.time_base, packet.is_keyframe = stream, frame_period, is_keyframe
                packet.pts = packet.dts = index
                if not stalled.is_set():
                    writer.mux(packet)

        (thread := Thread(target=send_packets)).start()
        try:
            yield stalled
        finally:
            stopped.set()
            thread.join()
