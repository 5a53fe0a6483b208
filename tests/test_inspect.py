"""`fdd inspect`, with an analyzer that reports only darkness."""

import csv
import json
import os
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from conftest import add_noise, save_image
from fake_cameras import FRAME_RATE, add_sensor_noise, fake_analyzer, load_scene, write_video  # noqa: F401

from fdd.jobs import inspect
from fdd.monitoring.sources import Source, VideoClock, read_samples

pytestmark = pytest.mark.usefixtures("fake_backend", "fake_analyzer")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(directory, scenes):
    for index, frame in enumerate(add_sensor_noise(scenes)):
        save_image(Path(directory, f"frame{index}.png"), frame)


def write_still_video(name, seconds=6, **options):
    return write_video(Path(name), add_sensor_noise([load_scene()] * seconds * FRAME_RATE), **options)


def read_csv(name):
    with Path("out", name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_conditions():
    return {row["source"]: row["conditions"] for row in read_csv("sources.csv")}


def write_camera_recordings():
    write_images("fleet/hall", [load_scene()] * 4)
    write_images("fleet/yard", [load_scene()] * 9 + [load_scene() / 5] * 3)
    scenes = [load_scene()] * 4 * FRAME_RATE + [0 * load_scene()] * 4 * FRAME_RATE + [load_scene()] * 3 * FRAME_RATE
    write_video(Path("fleet/gate.mp4"), add_sensor_noise(scenes))


def test_inspect_reports_sources_worst_first(run_fdd):
    write_camera_recordings()
    status, output = run_fdd("inspect", "fleet", "-o", "out")
    assert status == 0
    assert re.findall(r"fleet/(\S+) +\d+ +(\w+)", output) == [
        ("gate.mp4", "failed"),
        ("yard", "degraded"),
        ("hall", "ok"),
    ]
    assert Path("out/sources.csv").read_text().splitlines() == [
        "source,frames,status,conditions,damage",
        "fleet/gate.mp4,11,failed,no_signal,0.391",
        "fleet/yard,12,degraded,low_light,0.300",
        "fleet/hall,4,ok,,0.100",
    ]
    assert [json.loads(line) for line in Path("out/events.jsonl").read_text().splitlines()] == [
        {"source": "fleet/gate.mp4", "seconds": 4, "condition": "no_signal", "state": "start"},
        {"source": "fleet/gate.mp4", "seconds": 8, "condition": "no_signal", "state": "end"},
        {"source": "fleet/yard", "seconds": 9, "condition": "low_light", "state": "start"},
    ]
    frames = read_csv("frames.csv")
    assert len(frames) == 27
    assert [row["file"] for row in frames if row["source"] == "fleet/yard"] == [f"frame{n}.png" for n in range(12)]
    page = Path("out/report.html").read_text()
    assert (page.count("<section"), page.count("Worst frame:")) == (3, 3)
    assert '<rect x="4.0" width="4.0" height="1">' in page
    assert not re.search(r'<script|(src|href)="(?!data:|#)', page)


def test_report_shows_restored_frame_of_single_image(run_fdd):
    save_image(Path("noisy.png"), add_noise(load_scene()))
    save_image(Path("dark.png"), load_scene() // 5)
    assert run_fdd("inspect", "noisy.png", "-o", "out")[0] == 0
    assert len(set(re.findall(r'src="(data:image/jpeg[^"]+)', Path("out/report.html").read_text()))) == 2
    assert re.search(r"dark.png +1 +degraded +low_light", run_fdd("inspect", "dark.png")[1])


@pytest.mark.parametrize(
    ("gain", "options", "expected_status"),
    [
        (1, ["--fail-on", "degraded"], 0),
        (0.2, ["--fail-on", "degraded"], 1),
        (0.2, ["--fail-on", "failed"], 0),
        (0, ["--fail-on", "degraded"], 1),
        (0, ["--fail-on", "failed"], 1),
        (0.2, ["--fail-on", "degraded", "--ignore", "low_light"], 0),
    ],
)
def test_fail_on_sets_exit_status(run_fdd, gain, options, expected_status):
    write_images("camera", [gain * load_scene()] * 3)
    assert run_fdd("inspect", "camera", *options)[0] == expected_status


def test_unreadable_files_are_corrupt_and_other_sources_continue(run_fdd):
    write_images("in/good", [load_scene()] * 3)
    write_images("in/partial", [load_scene()] * 3)
    Path("in/partial/frame1.png").write_bytes(b"")
    Path("in/text.mp4").write_text("not a video")
    Path("in/empty.mkv").touch()
    content = write_still_video("in/truncated.mkv").read_bytes()
    Path("in/truncated.mkv").write_bytes(content[: 3 * len(content) // 4])
    status, output = run_fdd("inspect", "in", "-o", "out")
    assert status == 0
    corrupt = dict.fromkeys(["in/partial", "in/text.mp4", "in/empty.mkv", "in/truncated.mkv"], "corrupt")
    assert read_conditions() == corrupt | {"in/good": ""}
    assert "in/partial: frame1.png: the file is empty" in output
    assert all(f"corrupt: {name}: " in output for name in corrupt)


def test_invalid_packet_between_samples_is_corrupt(run_fdd):
    path = write_still_video("camera.mp4", 8, crf=15, bf=0)
    with av.open(path) as container:
        position, size = [(packet.pos, packet.size) for packet in container.demux()][2 * FRAME_RATE + 2]
    content = bytearray(path.read_bytes())
    content[position + 20 : position + size] = np.random.default_rng(0).bytes(size - 20)
    path.write_bytes(content)
    assert run_fdd("inspect", path, "-o", "out")[0] == 0
    events = [json.loads(line) for line in Path("out/events.jsonl").read_text().splitlines()]
    assert [(event["condition"], event["state"]) for event in events] == [("corrupt", "start"), ("corrupt", "end")]
    assert 2 <= events[0]["seconds"] <= 3


def test_invalid_inputs_are_named_and_other_sources_continue(run_fdd):
    write_images("good", [load_scene()] * 3)
    Path("empty").mkdir()
    Path("notes.txt").touch()
    status, output = run_fdd(
        "inspect", "absent", "empty", "notes.txt", "rtsp://admin:hunter2@127.0.0.1/", "good", "good", "-o", "out"
    )
    assert status == 1
    assert [row["source"] for row in read_csv("sources.csv")] == ["good"]
    for expected in (
        "absent: no such file",
        "empty: the directory contains no",
        "notes.txt: the suffix",
        "fdd monitor",
    ):
        assert expected in output
    assert "hunter2" not in output


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [(("--interval", "0"), "got 0"), (("--interval", "nan"), "got nan"), (("--ignore", "fogg"), "condition 'fogg'")],
)
def test_invalid_options_are_rejected(run_fdd, options, expected_message):
    status, output = run_fdd("inspect", ".", *options)
    assert status != 0
    assert expected_message in " ".join(output.replace("│", " ").split())  # Typer wraps its errors in a box


def test_source_names_are_escaped_in_all_outputs(run_fdd):
    names = ["=1+1", '<img src=x onerror="f()">', "[bold]a,b", os.fsdecode(b"caf\xe9\x1b[2J")]
    for name in names:
        save_image(Path(name, "@frame.png"), load_scene())
    status, output = run_fdd("inspect", *names, "-o", "out")
    assert status == 0
    assert set(read_conditions()) == {"'=1+1", *names[1:3], r"caf\xe9\x1b[2J"}
    assert {row["file"] for row in read_csv("frames.csv")} == {"'@frame.png"}
    assert "<img src=x" not in Path("out/report.html").read_text()
    assert "[bold]a,b" in output


def test_rerun_replaces_only_its_own_outputs(run_fdd):
    write_images("camera", [load_scene()])
    assert [run_fdd("inspect", "camera", "-o", "out")[0] for _ in range(2)] == [0, 0]
    Path("out/sources.csv").write_text("edited")
    assert run_fdd("inspect", "camera", "-o", "out")[0] == 1
    assert Path("out/sources.csv").read_text() == "edited"
    assert run_fdd("inspect", "camera", "-o", "out", "--overwrite")[0] == 0
    assert read_conditions() == {"camera": ""}


@pytest.mark.parametrize(
    ("interval", "keyframes_only", "expected"),
    [(2, False, [0, 2, 4]), (0.5, False, [0, 0.6, 1, 1.6]), (1, True, [0, 2.4, 4.8])],
)
def test_video_is_sampled_at_interval(interval, keyframes_only, expected):
    source = Source("camera", (write_still_video("camera.mkv", g=12),))
    assert [sample.seconds for sample in read_samples(source, interval, keyframes_only)][:4] == pytest.approx(expected)


def test_recording_that_starts_between_keyframes_is_not_corrupt(run_fdd):
    path = write_still_video("camera.ts", 8, g=10)
    with av.open(path) as container:
        position = [packet.pos for packet in container.demux()][4]
    path.write_bytes(path.read_bytes()[position:])
    assert run_fdd("inspect", path, "-o", "out")[0] == 0
    assert [(row["frames"], row["status"]) for row in read_csv("sources.csv")] == [("6", "ok")]


def test_video_clock_continues_across_missing_and_reset_timestamps():
    clock = VideoClock()
    seconds = [clock.advance(SimpleNamespace(time=time), 2) for time in (100, 100.5, None, 102, 101.5, 0, 0.5)]
    assert seconds == [0, 0.5, 1, 2, 2, 2.5, 3]


def test_ray_workers_produce_local_outputs(run_fdd, monkeypatch):
    def map_in_reverse(create_worker, sources, address, device):
        create_worker, sources = pickle.loads(pickle.dumps((create_worker, sources[::-1])))
        return pickle.loads(pickle.dumps(list(create_worker()(sources))))

    monkeypatch.setattr(inspect, "map_on_cluster", map_in_reverse)
    write_camera_recordings()
    assert run_fdd("inspect", "fleet", "-o", "local")[0] == 0
    assert run_fdd("inspect", "fleet", "-o", "ray", "--ray", "local")[0] == 0
    for name in inspect.OUTPUT_FORMATTERS:
        assert Path("ray", name).read_bytes() == Path("local", name).read_bytes()
