"""Print the figures of docs/results.md on real degradations, and on the images that restoring changes.

SAMPLES is the sample directory that docs/benchmarks.md describes. The table "barcodes" needs `pip install zxing-cpp`.
Of each directory's files in name order, the first, third and so on are the "seen" half, which may inform the design.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import torch
from PIL import Image, ImageDraw
from reporting import Rows, make_parser, parse_with_tables, print_row
from skimage.metrics import peak_signal_noise_ratio
from torch.nn import functional

from fdd import Restorer
from fdd.media.directories import find_images
from fdd.ops.layout import convert_uint8_to_batch
from fdd.task_models.sources import call_factory

HALVES = {"seen": slice(0, None, 2), "unseen": slice(1, None, 2), "both": slice(None)}
MODEL_INPUT_HEIGHT = 360
CAMVID_CAR_INDEX = 8
VOC_VEHICLE_NAMES = ("car", "bus", "truck")
YOLO_VEHICLE_INDICES = (3, 4)  # bus and car, in the night images' labels
MIN_TONE_CHANGE = 4  # the mean change, in gray levels, from which an image counts as restored
MIN_SCAN_PSNR = 32  # of a restored clean scan
MAX_SCAN_PSNR_LOSS = 1  # of a scan with faint noise
CLEAN_DIRECTORIES = (
    "imagenet",
    "photos/test",
    "camvid/train/images",
    "nyu/train/images",
    "real/noise/clean",
    "real/low_light/clean",
)
DEGRADED_DIRECTORIES = ("real/fog", "real/night", "real/rain_snow", "real/underwater", "real/washed_out", "real/shake")

Overlay = Callable[[Image.Image], tuple[Image.Image, int]]
"""Returns the image with the overlay, and the index of the row at which the original image starts in it."""


@dataclass(frozen=True)
class RealImageBenchmark:
    """A restorer and one half of the samples. Each `measure_` method yields one table's rows."""

    samples: Path
    half: slice
    restorer: Callable[[torch.Tensor], torch.Tensor]

    def compute_vehicle_ious(self, degradation: str) -> list[list[float]]:
        """Return the IoU before and after restoring, for each "fog" or "night" image that has a vehicle."""
        model = onnxruntime.InferenceSession(self.samples / "judges/camvid_segmentation.onnx")
        scores = []
        for path in self._list_paths(f"real/{degradation}/images"):
            image = load_rgb_image(path)
            resized = resize_for_model(image)
            mask = _read_vehicle_mask(path, image.size, resized.size)
            if mask.any():
                before, after = np.array(resized), self._restore_image(resized)
                scores.append([_compute_car_iou(model, pixels, mask) for pixels in (before, after)])
        return scores

    def measure_vehicles(self) -> Rows:
        for degradation in ("fog", "night"):
            yield _make_gain_row(f"vehicle IoU, {degradation}", self.compute_vehicle_ious(degradation))

    def measure_fog(self) -> Rows:
        """Count the fog images whose tone changes, and those of them where it still does behind a dark pole."""

        def is_restored(pixels: np.ndarray) -> bool:
            return np.abs(self._restore_image(pixels).astype(int) - pixels).mean() > MIN_TONE_CHANGE

        images = [np.array(image) for image in self._load_images("real/fog/images")]
        restored = [image for image in images if is_restored(image)]
        yield "fog restored", len(images), len(restored)
        for image in restored:
            image[:, round(0.3 * image.shape[1]) : round(0.35 * image.shape[1])] = 20
        yield "of those, behind a pole", len(restored), sum(map(is_restored, restored))

    def measure_pairs(self) -> Rows:
        yield _make_gain_row("PSNR, noise", self._compute_pair_psnrs("noise"))
        yield _make_gain_row("PSNR, low_light", self._compute_pair_psnrs("low_light"))
        for name, overlay in {"timestamp": _draw_timestamp, "lamps": _draw_lamps, "letterbox": _add_letterbox}.items():
            yield _make_gain_row(f"PSNR, low_light, {name}", self._compute_pair_psnrs("low_light", overlay))

    def measure_scans(self) -> Rows:
        scans = [np.array(image) for image in self._load_images("real/documents")]
        harmed_count = 0
        for scan in scans:
            noisy = (scan + np.random.default_rng(0).normal(0, 4, scan.shape)).round().clip(0, 255).astype(np.uint8)
            psnr_loss = _compute_psnr(noisy, scan) - _compute_psnr(self._restore_image(noisy), scan)
            if _compute_psnr(self._restore_image(scan), scan) < MIN_SCAN_PSNR or psnr_loss >= MAX_SCAN_PSNR_LOSS:
                harmed_count += 1
        yield "scans harmed", len(scans), harmed_count

    def measure_barcodes(self) -> Rows:
        from zxingcpp import read_barcodes

        def read_texts(image: Image.Image | np.ndarray) -> set[str]:
            # The reader takes an array's channels as BGR, so every image is passed to it as a PIL image.
            return {barcode.text for barcode in read_barcodes(Image.fromarray(np.asarray(image)))}

        images = self._load_images("real/barcodes/images")
        lost_texts = [read_texts(image) - read_texts(self._restore_image(image)) for image in images]
        yield "barcodes lost", len(images), sum(map(bool, lost_texts))

    def measure_changed_images(self) -> Rows:
        for directory in (*CLEAN_DIRECTORIES, *DEGRADED_DIRECTORIES):
            images = self._load_images(directory)
            changed_count = sum(not np.array_equal(self._restore_image(image), image) for image in images)
            yield f"changed, {directory}", len(images), changed_count

    def _compute_pair_psnrs(self, degradation: str, overlay: Overlay | None = None) -> list[list[float]]:
        """Return each pair's PSNR before and after restoring, over the pixels that `overlay` does not cover."""
        degraded_images = self._load_images(f"real/{degradation}/degraded")
        clean_images = self._load_images(f"real/{degradation}/clean")
        scores = []
        for degraded, clean in zip(degraded_images, clean_images, strict=True):
            overlaid, top = overlay(degraded.copy()) if overlay else (degraded, 0)
            rows = slice(top, top + clean.height)
            before, after = np.array(overlaid)[rows], self._restore_image(overlaid)[rows]
            is_visible = (before == degraded).all(2)
            target = np.array(clean)[is_visible]
            scores.append([_compute_psnr(pixels[is_visible], target) for pixels in (before, after)])
        return scores

    def _list_paths(self, directory: str) -> list[Path]:
        return find_images(self.samples / "data" / directory)[self.half]

    def _load_images(self, directory: str) -> list[Image.Image]:
        return [load_rgb_image(path) for path in self._list_paths(directory)]

    def _restore_image(self, image: Image.Image | np.ndarray) -> np.ndarray:
        restored = self.restorer(convert_uint8_to_batch(np.array(image)))[0]
        return (255 * restored).round().byte().permute(1, 2, 0).contiguous().numpy()


def load_rgb_image(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


def resize_for_model(image: Image.Image) -> Image.Image:
    """Resize to the height of the CamVid model's training images."""
    width = round(MODEL_INPUT_HEIGHT * image.width / image.height)
    return image.resize((width, MODEL_INPUT_HEIGHT), Image.Resampling.BICUBIC)


def _make_gain_row(label: str, scores: list[list[float]]) -> tuple[object, ...]:
    before, after = np.mean(scores, 0)
    return label, len(scores), f"{before:.1f}", f"{after:.1f}", f"{after - before:+.1f}"


def _compute_psnr(image: np.ndarray, clean: np.ndarray) -> float:
    return 100 if np.array_equal(image, clean) else peak_signal_noise_ratio(clean, image)


def _read_vehicle_mask(image_path: Path, image_size: tuple[int, int], mask_size: tuple[int, int]) -> np.ndarray:
    """Return the union of the vehicle boxes in the image's VOC or YOLO label. Sizes are (width, height)."""
    label_path = image_path.parent.with_name("labels") / f"{image_path.stem}.xml"
    if label_path.exists():
        corners = [
            [float(element.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")]
            for element in ElementTree.parse(label_path).iter("object")
            if element.findtext("name") in VOC_VEHICLE_NAMES
        ]
        boxes = np.reshape(corners, (-1, 4)) / np.tile(image_size, 2)
    else:
        rows = np.loadtxt(label_path.with_suffix(".txt"), ndmin=2)
        centers, sizes = np.split(rows[np.isin(rows[:, 0], YOLO_VEHICLE_INDICES), 1:], 2, 1)
        boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])
    mask = np.zeros(mask_size[::-1], bool)
    for left, top, right, bottom in (boxes.clip(0, 1) * np.tile(mask_size, 2)).round().astype(int):
        mask[top:bottom, left:right] = True
    return mask


def _compute_car_iou(model: onnxruntime.InferenceSession, image: np.ndarray, mask: np.ndarray) -> float:
    (logits,) = model.run(None, {model.get_inputs()[0].name: convert_uint8_to_batch(image).numpy()})
    upsampled = functional.interpolate(torch.from_numpy(logits), mask.shape, mode="bilinear")[0]
    is_car = upsampled.argmax(0).numpy() == CAMVID_CAR_INDEX
    return 100 * (is_car & mask).sum() / (is_car | mask).sum()


def _draw_timestamp(image: Image.Image) -> tuple[Image.Image, int]:
    ImageDraw.Draw(image).text((12, 8), "2026-03-14 02:17:45", "white", font_size=image.height / 14)
    return image, 0


def _draw_lamps(image: Image.Image) -> tuple[Image.Image, int]:
    for x, y in ((0.2, 0.2), (0.55, 0.12), (0.8, 0.3)):
        ImageDraw.Draw(image).circle((x * image.width, y * image.height), image.width / 35, (255, 244, 214))
    return image, 0


def _add_letterbox(image: Image.Image) -> tuple[Image.Image, int]:
    square = Image.new("RGB", (image.width, image.width), (114, 114, 114))
    top = (image.width - image.height) // 2
    square.paste(image, (0, top))
    return square, top


TABLES = {
    "vehicles": RealImageBenchmark.measure_vehicles,
    "fog": RealImageBenchmark.measure_fog,
    "pairs": RealImageBenchmark.measure_pairs,
    "scans": RealImageBenchmark.measure_scans,
    "barcodes": RealImageBenchmark.measure_barcodes,
    "touched": RealImageBenchmark.measure_changed_images,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("samples", type=Path, metavar="SAMPLES")
    parser.add_argument("--half", choices=HALVES, default="unseen")
    parser.add_argument("--weights", help="a weights file that replaces the pretrained weights")
    parser.add_argument("--family", action="append", help="run this family's expert, with no gate")
    parser.add_argument("--peer", help="file.py:function that returns another restorer")
    arguments = parse_with_tables(parser, TABLES)
    if arguments.peer:
        restorer = call_factory(arguments.peer)
    else:
        restorer = Restorer(weights=arguments.weights, families=arguments.family)
    benchmark = RealImageBenchmark(arguments.samples, HALVES[arguments.half], restorer)
    for name in arguments.tables:
        for row in TABLES[name](benchmark):
            print_row(*row)


if __name__ == "__main__":
    main()
