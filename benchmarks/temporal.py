"""Print the tables of docs/results-temporal.md, and the fusion timings of docs/speed.md.

Each compares streams with and without temporal fusion. CLIPS has the video files that docs/benchmarks.md lists.
"""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from reporting import Rows, make_parser, parse_with_tables, print_header, print_row
from skimage.metrics import peak_signal_noise_ratio
from video_sequences import DEGRADATIONS, Clip, apply_corruption, read_clip

from fdd import Restorer
from fdd.backend import StreamStep
from fdd.evaluation.corruptions import SETS
from fdd.evaluation.tasks.detection import Detection
from fdd.fast.temporal import TemporalStream
from fdd.ops.layout import convert_uint8_to_batch
from fdd.task_models.boxes import Boxes

TUNING_CLIPS = {"hall": Clip("people-detection.mp4", 29.5), "warehouse": Clip("worker-zone-detection.mp4", 40, 4)}
TEST_CLIPS = {
    "store": Clip("store-aisle-detection.mp4", 34, 4),
    "classroom": Clip("classroom.mp4", 15, 2),
    "room": Clip("one-by-one-person-detection.mp4", 68),
    "parking lot": Clip("person-bicycle-car-detection.mp4", 43.5),
    "dashcam": Clip("solidWhiteRight.mp4", 1, 2),
}
MOVING_CAMERAS = {"dashcam"}
SIZE = (480, 270)
FRAME_COUNT = 30
SCORED_FRAMES = slice(15, None)
DETECTED_FRAMES = slice(14, None, 3)
DETECTED_DEGRADATIONS = ("shot noise 5", "Gaussian noise 2", "Gaussian noise 2, CRF 30", "low light")
DETECTOR = "facebook/detr-resnet-50"
TABLES = ("psnr", "detection", "fog", "small_object", "corruptions", "time")
METHOD_LABELS = {"single": "single frame", "fused": "fused"}  # by the field of `Sequences`


class Sequences(NamedTuple):
    """One degraded sequence and its two restorations, each uint8 (T, H, W, 3)."""

    degraded: np.ndarray
    single: np.ndarray
    fused: np.ndarray


def restore_single_frames(restorer: Restorer, frames: np.ndarray) -> list[StreamStep]:
    """Return the steps of a stream without fusion."""
    restore_frame = restorer.backend.open_stream()
    return [restore_frame(convert_uint8_to_batch(frame, restorer.device)) for frame in frames]


def restore_sequence(restorer: Restorer, frames: np.ndarray) -> Sequences:
    """Restore with and without fusion. Fusion never changes the network's input, so one pass of it serves both."""
    single = restore_single_frames(restorer, frames)
    replay = iter(single)
    stream = TemporalStream(lambda _: next(replay), restorer.analyze)
    fused = [stream(convert_uint8_to_batch(frame, restorer.device)) for frame in frames]
    batches = (torch.cat([step.frame for step in steps]).permute(0, 2, 3, 1) for steps in (single, fused))
    return Sequences(frames, *((255 * batch).round().byte().cpu().numpy() for batch in batches))


def compute_psnr_gain(clean: np.ndarray, sequences: Sequences, frames: slice) -> tuple[float, float]:
    """Return the single-frame PSNR over `frames`, and the gain of fusion, in dB."""
    single, fused = (peak_signal_noise_ratio(clean[frames], restored[frames]) for restored in sequences[1:])
    return single, fused - single


def compute_flicker(clean: np.ndarray, frames: np.ndarray) -> float:
    """Return the RMS difference between consecutive scored `frames`, at the pixels that are static in `clean`."""
    clean_differences = np.diff(clean[SCORED_FRAMES].astype(np.float32), axis=0)
    differences = np.diff(frames[SCORED_FRAMES].astype(np.float32), axis=0)
    is_static = np.abs(clean_differences).max(-1) <= 1
    return np.sqrt(np.mean(differences[is_static] ** 2))


class Detector:
    """DETR at the frames' own size."""

    def __init__(self) -> None:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        self.processor = AutoImageProcessor.from_pretrained(DETECTOR, do_resize=False)
        self.model = AutoModelForObjectDetection.from_pretrained(DETECTOR).eval()

    def detect_objects(self, frame: np.ndarray) -> Boxes:
        """Return the detections in uint8 (H, W, 3), with corners in [0, 1]."""
        outputs = self.model(**self.processor(frame, return_tensors="pt"))
        (result,) = self.processor.post_process_object_detection(outputs, threshold=0.05)
        return Boxes(*(result[key].numpy() for key in ("boxes", "labels", "scores")))


class TemporalBenchmark:
    """Each `measure_` method yields one table's header and rows."""

    def __init__(self, restorer: Restorer, directory: Path, clips: dict[str, Clip]) -> None:
        self.restorer = restorer
        self.directory = directory
        self.clips = clips
        self.clean = {name: read_clip(directory, clip, FRAME_COUNT, SIZE) for name, clip in clips.items()}
        self.fixed_cameras = [name for name in clips if name not in MOVING_CAMERAS]
        self.cache: dict[tuple[str, str], Sequences] = {}

    def get_sequences(self, name: str, degradation: str) -> Sequences:
        if (name, degradation) not in self.cache:
            self.cache[name, degradation] = restore_sequence(self.restorer, DEGRADATIONS[degradation](self.clean[name]))
        return self.cache[name, degradation]

    def measure_psnr(self) -> Rows:
        yield "Degradation", "Value, dB", *self.clips, "Fixed cameras", "Worst frame"
        for degradation in DEGRADATIONS:
            results, frame_gains = {}, []
            for name, clean in self.clean.items():
                sequences = self.get_sequences(name, degradation)
                results[name] = compute_psnr_gain(clean, sequences, SCORED_FRAMES)
                frames = (slice(index, index + 1) for index in range(1, FRAME_COUNT))
                frame_gains += [compute_psnr_gain(clean, sequences, frame)[1] for frame in frames]
            mean_gain = np.mean([results[name][1] for name in self.fixed_cameras])
            gains = (f"{gain:+.2f}" for _, gain in results.values())
            yield degradation, "gain", *gains, f"{mean_gain:+.2f}", f"{min(frame_gains):+.2f}"
            yield degradation, "single-frame PSNR", *(f"{single:.1f}" for single, _ in results.values()), "", ""

    def measure_detection(self) -> Rows:
        """Score against the clean frames' detections above 0.9, so the clean frames score 100."""
        yield "Degradation", "Cameras", "Objects", "Method", "AP50", "AP", "Precision", "Recall"
        detector = Detector()
        task = Detection(confidence=0.9)
        labels = {
            name: [task.convert_to_label(detector.detect_objects(frame), SIZE) for frame in clean[DETECTED_FRAMES]]
            for name, clean in self.clean.items()
        }

        def compute_scores(names: list[str], degradation: str, method: str) -> np.ndarray:
            image_statistics = []
            for name in names:
                frames = getattr(self.get_sequences(name, degradation), method)[DETECTED_FRAMES]
                image_statistics += map(task.compute_statistics, map(detector.detect_objects, frames), labels[name])
            metrics = task.compute_metrics(image_statistics, np.ones((1, len(image_statistics))))
            return np.concatenate([metrics[key] for key in ("ap50", "ap", "precision", "recall")])

        groups = {"fixed": self.fixed_cameras, "moving": sorted(MOVING_CAMERAS & self.clips.keys())}
        for cameras, names in groups.items():
            object_count = sum(len(boxes.scores) for name in names for boxes in labels[name])
            if not object_count:
                continue
            for degradation in DETECTED_DEGRADATIONS:
                row_start = (degradation, cameras, object_count)
                single, fused = (compute_scores(names, degradation, method) for method in METHOD_LABELS)
                for label, scores in zip(METHOD_LABELS.values(), (single, fused), strict=True):
                    yield *row_start, label, *(f"{score:.1f}" for score in scores)
                recovery_ratios = (fused - single) / np.maximum(100 - single, 1e-6)
                yield *row_start, "recovery ratio", *(f"{ratio:.0%}" for ratio in recovery_ratios)

    def measure_fog(self) -> Rows:
        """Measure the flicker of the input and of both restorations."""
        yield "Degradation", "Frames", *self.fixed_cameras
        for degradation in ("static fog", "static fog, CRF 23"):
            for field, label in {"degraded": "input", **METHOD_LABELS}.items():
                flickers = (
                    compute_flicker(self.clean[name], getattr(self.get_sequences(name, degradation), field))
                    for name in self.fixed_cameras
                )
                yield degradation, label, *(f"{flicker:.2f}" for flicker in flickers)

    def measure_small_object(self) -> Rows:
        """Measure the fraction of contrast that remains in squares that move 30 pixels per frame."""
        squares = [(4, 100), (8, 100), (8, 50), (16, 50)]
        yield "Degradation", "Method", *(f"{size} pixels, {contrast} levels" for size, contrast in squares)
        background = self.clean[self.fixed_cameras[-1]][:15]
        clean = background.astype(int)
        masks = np.zeros((len(squares), *background.shape), bool)
        for row, (size, contrast) in enumerate(squares):
            for index in range(len(clean)):
                top, left = 40 + 50 * row, 10 + 30 * index
                masks[row, index, top : top + size, left : left + size] = True
            clean[masks[row]] += contrast
        clean = clean.clip(0, 255).astype(np.uint8)
        masks[:, :8] = False  # score only the last 7 frames
        for degradation in ("Gaussian noise 2", "Gaussian noise 2, CRF 30", "shot noise 5", "low light"):
            with_squares, without_squares = (
                np.array(restore_sequence(self.restorer, DEGRADATIONS[degradation](frames))[1:], float)
                for frames in (clean, background)
            )
            for label, differences in zip(METHOD_LABELS.values(), with_squares - without_squares, strict=True):
                fractions = (
                    differences[mask].mean() / (clean[mask].mean() - background[mask].mean()) for mask in masks
                )
                yield degradation, label, *(f"{fraction:.0%}" for fraction in fractions)

    def measure_corruptions(self) -> Rows:
        """Measure the gain under every corruption, on 6 frames of 256x144 from the first and the last clip."""
        first_name, *_, last_name = self.clips
        clean_sequences = {
            name: read_clip(self.directory, self.clips[name], 6, (256, 144)) for name in (first_name, last_name)
        }
        yield "Gain, dB", *(f"{name}, severity {severity}" for name in clean_sequences for severity in (2, 5))
        for corruption in SETS["all"]:
            cells = []
            for clean in clean_sequences.values():
                for severity in (2, 5):
                    sequences = restore_sequence(self.restorer, apply_corruption(clean, corruption, severity))
                    cells.append(f"{compute_psnr_gain(clean, sequences, slice(2, None))[1]:+.2f}")
            yield corruption, *cells

    def measure_time(self) -> Rows:
        """Measure process CPU time. The two streams alternate on each frame, and the first frame is not counted."""
        yield "Frames", "Single frame, ms", "Fused, ms", "Ratio"
        for size, frame_count in (SIZE, 11), ((1280, 720), 4):
            clean = read_clip(self.directory, next(iter(self.clips.values())), frame_count, size)
            for degradation in ("Gaussian noise 2", "static fog"):
                streams = [self.restorer.open_stream(temporal=temporal) for temporal in (False, True)]
                seconds = np.zeros((frame_count, len(streams)))
                for row, frame in enumerate(DEGRADATIONS[degradation](clean)):
                    for column, stream in enumerate(streams):
                        start_time = time.process_time()
                        stream.step(frame)
                        seconds[row, column] = time.process_time() - start_time
                single, fused = 1000 * seconds[1:].mean(0)
                yield f"{size[0]}x{size[1]}, {degradation}", f"{single:.0f}", f"{fused:.0f}", f"{fused / single:.2f}"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("clip_directory", type=Path, metavar="CLIPS")
    parser.add_argument("--tuning", action="store_true", help="use the clips on which the constants were selected")
    parser.add_argument("--weights", help="a weights file that replaces the pretrained weights")
    arguments = parse_with_tables(parser, TABLES)
    clips = TUNING_CLIPS if arguments.tuning else TEST_CLIPS
    benchmark = TemporalBenchmark(Restorer(weights=arguments.weights), arguments.clip_directory, clips)
    with torch.no_grad():
        for name in arguments.tables:
            rows = getattr(benchmark, f"measure_{name}")()
            print_header(*next(rows))
            for row in rows:
                print_row(*row)


if __name__ == "__main__":
    main()
