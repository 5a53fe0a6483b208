"""Print the tables of docs/results-cameras.md, and the camera health timings of docs/speed.md.

SAMPLES is the sample directory that docs/benchmarks.md describes, and CLIPS has the videos of
intel-iot-devkit/sample-videos. Of each directory's files in name order, the first, third and so on are the "seen" half,
on which thresholds may be selected.
The table "jpegs" needs `pip install --target DIRECTORY cleanvision`, and "streams" needs mediamtx on the PATH.
"""

import argparse
import contextlib
import io
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, build_opener

import av
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from reporting import make_parser, parse_with_tables, print_header, print_row
from synthetic_cameras import VARIANTS, write_camera

from fdd import Restorer
from fdd.media.directories import find_images
from fdd.monitoring.detection import ConditionDetector
from fdd.monitoring.inspection import SourceResult, inspect_samples
from fdd.monitoring.sources import find_sources, read_samples

HALVES = {"seen": slice(0, None, 2), "unseen": slice(1, None, 2), "both": slice(None)}
EXPECTED_CONDITIONS = {
    "real/fog/images": "fog",
    "real/low_light/degraded": "low_light",
    "real/night/images": "low_light",
    "real/noise/degraded": "noise",
    "real/rain_snow/images": "precipitation",
    "real/underwater/images": "color_cast",
    "real/washed_out/images": "overexposure",
    "real/shake/images": "motion_blur",
}
CLEAN_DIRECTORIES = ("photos/test", "real/low_light/clean", "real/noise/clean", "nyu/test/images")
SPEED_CLIP = "classroom.mp4"
JPEG_COUNT = 100
STREAM_COUNT = 16
STREAM_INTERVAL_SECONDS = 2
ACCURACY_COLUMNS = ("Sources", "Detected", "Recall", "Precision", "With any condition")
FALSE_ALARM_COLUMNS = ("Sources", "With any condition", "Conditions")


def inspect_path(restorer: Restorer, path: Path, keyframes_only: bool = False) -> SourceResult:
    """Run `fdd inspect`'s loop on one source."""
    source = find_sources([path])[0][0]
    return inspect_samples(path.name, read_samples(source, 1.0, keyframes_only), ConditionDetector(restorer.analyze))


def print_accuracy(
    label: str, condition: str, positives: Sequence[Collection[str]], negatives: Sequence[Collection[str]]
) -> None:
    """Print recall and precision. Each item of `positives` and `negatives` is the conditions of one source."""
    true_count = sum(condition in conditions for conditions in positives)
    false_count = sum(condition in conditions for conditions in negatives)
    precision = f"{true_count / (true_count + false_count):.2f}" if true_count + false_count else "-"
    recall = f"{true_count / len(positives):.2f}"
    print_row(label, len(positives), true_count, recall, precision, sum(map(bool, positives)))


def print_false_alarms(label: str, results: Sequence[Collection[str]]) -> None:
    counts = Counter(name for conditions in results for name in conditions)
    summary = ", ".join(f"{name} {count}" for name, count in counts.most_common())
    print_row(label, len(results), sum(map(bool, results)), summary)


def measure_real_images(restorer: Restorer, arguments: argparse.Namespace) -> None:
    results = {
        name: [
            inspect_path(restorer, path).conditions
            for path in find_images(arguments.samples / "data" / name)[HALVES[arguments.half]]
        ]
        for name in (*EXPECTED_CONDITIONS, *CLEAN_DIRECTORIES)
    }
    negatives = [conditions for name in CLEAN_DIRECTORIES for conditions in results[name]]
    print_header("Real images", *ACCURACY_COLUMNS)
    for name, condition in EXPECTED_CONDITIONS.items():
        print_accuracy(f"{name}: {condition}", condition, results[name], negatives)
    print_header("Clean images", *FALSE_ALARM_COLUMNS)
    for name in CLEAN_DIRECTORIES:
        print_false_alarms(name, results[name])


def measure_simulated_cameras(restorer: Restorer, arguments: argparse.Namespace) -> None:
    results: dict[str, list[Collection[str]]] = {variant: [] for variant in VARIANTS}
    with TemporaryDirectory() as temporary_directory:
        for image_path in find_images(arguments.samples / "data/photos/test")[HALVES[arguments.half]]:
            for variant in VARIANTS:
                path = Path(arguments.cache or temporary_directory, f"{image_path.stem} {variant}.mp4")
                if not path.exists():
                    write_camera(path, Image.open(image_path).convert("RGB"), variant)
                results[variant].append(inspect_path(restorer, path).conditions)
    healthy = {variant: results.pop(variant) for variant in VARIANTS if variant.startswith("healthy")}
    negatives = [conditions for group in healthy.values() for conditions in group]
    print_header("Simulated fault", *ACCURACY_COLUMNS)
    for variant, positives in results.items():
        condition = variant.split(",")[0]
        other_groups = [group for name, group in results.items() if not name.startswith(condition)]
        other_faults = [conditions for group in other_groups for conditions in group]
        print_accuracy(variant, condition, positives, negatives + other_faults)
    print_header("Simulated camera", *FALSE_ALARM_COLUMNS)
    for variant, group in healthy.items():
        print_false_alarms(variant, group)


def measure_clips(restorer: Restorer, arguments: argparse.Namespace) -> None:
    results = [inspect_path(restorer, path) for path in sorted(arguments.clips.glob("*.mp4"))[HALVES[arguments.half]]]
    print_header("Real healthy cameras", *FALSE_ALARM_COLUMNS)
    for result in results:
        if result.conditions:
            print_false_alarms(result.name, [result.conditions])
    print_false_alarms("all", [result.conditions for result in results])


def read_clocks() -> tuple[float, float]:
    """Return the wall time, and the CPU time of this process and its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime


def compare_speed(label: str, function: Callable[[], object], baseline: Callable[[], object], round_count: int) -> None:
    """Print the median wall and CPU times of interleaved calls, and their ratios."""
    durations: dict[Callable[[], object], list[list[float]]] = {function: [], baseline: []}
    for call in [function, baseline] * round_count:
        start = read_clocks()
        call()
        durations[call].append([after - before for before, after in zip(start, read_clocks(), strict=True)])
    for index, clock in enumerate(("wall", "CPU")):
        seconds = statistics.median(times[index] for times in durations[function])
        baseline_seconds = statistics.median(times[index] for times in durations[baseline])
        print_row(label, clock, f"{seconds:.2f} s", f"{baseline_seconds:.2f} s", f"{seconds / baseline_seconds:.2f}")


def decode_video(path: Path, keyframes_only: bool) -> None:
    """Decode with PyAV, and convert one frame per second to RGB."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        next_seconds = 0
        stream.codec_context.thread_type = "AUTO"
        for packet in container.demux(stream):
            if keyframes_only and packet.size and not packet.is_keyframe:  # the empty last packet flushes the decoder
                continue
            for frame in packet.decode():
                if frame.time >= next_seconds:
                    next_seconds = int(frame.time) + 1
                    frame.to_ndarray(format="rgb24")


def measure_video(restorer: Restorer, arguments: argparse.Namespace) -> None:
    print_header("A 1080p video", "Clock", "Time", "Decoding", "Ratio")
    for label, keyframes_only in (("`inspect`", False), ("`inspect --keyframes`", True)):
        function = partial(inspect_path, restorer, arguments.clips / SPEED_CLIP, keyframes_only)
        baseline = partial(decode_video, arguments.clips / SPEED_CLIP, keyframes_only)
        compare_speed(label, function, baseline, arguments.rounds)


def measure_jpegs(restorer: Restorer, arguments: argparse.Namespace) -> None:
    sys.path.append(str(arguments.peers))
    from cleanvision import Imagelab

    def find_issues(directory: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            Imagelab(directory, verbose=False).find_issues(verbose=False)

    print_header("`inspect` on", "Clock", "Time", "CleanVision", "Ratio")
    for width, height in ((1920, 1080), (640, 360)):
        with TemporaryDirectory() as directory, av.open(arguments.clips / SPEED_CLIP) as container:
            for index, frame in enumerate(islice(container.decode(video=0), 0, 5 * JPEG_COUNT, 5)):
                frame.to_image().resize((width, height)).save(f"{directory}/{index}.jpg", quality=90)
            function = partial(inspect_path, restorer, Path(directory))
            baseline = partial(find_issues, directory)
            compare_speed(f"{JPEG_COUNT} JPEGs of {width}x{height}", function, baseline, arguments.rounds)


def encode_camera_stream(input_path: Path, output_path: Path, keyframe_seconds: int) -> None:
    """Encode the first 12 seconds as a 1080p camera would: 25 frames per second, 4 Mbit/s, no B-frames."""
    options = {"preset": "veryfast", "b": "4M", "bf": "0", "g": str(25 * keyframe_seconds), "sc_threshold": "0"}
    with av.open(input_path) as reader, av.open(output_path, "w") as writer:
        stream = writer.add_stream("libx264", 25, options=options, width=1920, height=1080)
        for frame in islice(reader.decode(video=0), 12 * 25):
            writer.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_ndarray(format="rgb24"))))
        writer.mux(stream.encode())


def scrape_metrics(port: int) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {"time": [time.monotonic()]}
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as response:
        for family in text_string_to_metric_families(response.read().decode()):
            for sample in family.samples:
                values.setdefault(sample.name, []).append(sample.value)
    return values


def measure_streams(restorer: Restorer, arguments: argparse.Namespace) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from rtsp_server import find_unused_port, is_listening, publish_video, run_rtsp_server, wait_until

    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        port = find_unused_port()
        encode_camera_stream(arguments.clips / SPEED_CLIP, directory / "camera.mp4", arguments.keyframe_seconds)
        url = stack.enter_context(run_rtsp_server(shutil.which("mediamtx"), directory))[0] + "/camera"
        stack.enter_context(publish_video(directory / "camera.mp4", url))
        command = [sys.executable, "-m", "fdd", "monitor", *[url] * STREAM_COUNT, "--metrics-port", str(port)]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(process.terminate)
        wait_until(lambda: is_listening(port) and min(scrape_metrics(port).get("fdd_camera_samples_total", [0])) >= 2)
        print_header("Seconds", "Samples of the slowest stream", "Expected", "Cores", "Resident MiB", "Failures")
        first = scrape_metrics(port)
        for _ in range(4):
            time.sleep(arguments.seconds / 4)
            latest = scrape_metrics(port)
            seconds, sample_count, cpu_seconds = (
                min(after - before for before, after in zip(first[name], latest[name], strict=True))
                for name in ("time", "fdd_camera_samples_total", "process_cpu_seconds_total")
            )
            memory_bytes = latest["process_resident_memory_bytes"][0]
            failure_count = sum(latest["fdd_camera_connection_failures_total"])
            counts = round(seconds), int(sample_count), round(seconds / STREAM_INTERVAL_SECONDS)
            print_row(*counts, f"{cpu_seconds / seconds:.2f}", round(memory_bytes / 2**20), int(failure_count))


TABLES = {
    "photos": measure_real_images,
    "synthetic": measure_simulated_cameras,
    "clips": measure_clips,
    "video": measure_video,
    "jpegs": measure_jpegs,
    "streams": measure_streams,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("samples", type=Path, metavar="SAMPLES")
    parser.add_argument("clips", type=Path, metavar="CLIPS")
    parser.add_argument("--half", choices=HALVES, default="unseen")
    parser.add_argument("--cache", type=Path, help="synthetic: an existing directory that caches the encoded cameras")
    parser.add_argument("--rounds", type=int, default=3, help="video, jpegs: interleaved repetitions")
    parser.add_argument("--peers", type=Path, help="jpegs: the directory of `pip install --target DIR cleanvision`")
    parser.add_argument("--seconds", type=float, default=60, help="streams: the duration")
    parser.add_argument("--keyframe-seconds", type=int, default=2, help="streams: the time between keyframes")
    arguments = parse_with_tables(parser, TABLES)
    restorer = Restorer(device="cpu")
    for name in arguments.tables:
        TABLES[name](restorer, arguments)


if __name__ == "__main__":
    main()
