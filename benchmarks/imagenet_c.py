"""Print top-1 accuracy under the ImageNet-C protocol: ResNet-50, severity 5, saved as JPEG at quality 85.

IMAGES holds 224x224 images as WNID/INDEX.jpg, where INDEX is the class. Each corruption takes the next
--per-corruption images, so that together they cover the directory. The corruptions come from the corruption library,
not from the released files.
"""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from reporting import make_parser, print_header, print_row

from fdd import Restorer
from fdd.evaluation.corruptions import COMMON, Condition, corrupt_image
from fdd.ops.color import IMAGENET_MEAN, IMAGENET_STD
from fdd.ops.layout import convert_uint8_to_batch
from fdd.task_models.sources import call_factory

MODEL = "resnet50.tv_in1k"
SEVERITY = 5
JPEG_QUALITY = 85


def load_corrupted_image(path: Path, corruption: str) -> torch.Tensor:
    """Return (1, 3, 224, 224) in [0, 1], after the corruption and a JPEG round trip."""
    pixels = np.array(Image.open(path).convert("RGB"))
    file = io.BytesIO()
    Image.fromarray(corrupt_image(pixels, Condition(corruption, SEVERITY))).save(file, "JPEG", quality=JPEG_QUALITY)
    return convert_uint8_to_batch(np.array(Image.open(file)))


def print_accuracies(
    paths: list[Path], image_count: int, methods: dict[str, Callable[[torch.Tensor], torch.Tensor]]
) -> None:
    """Print a row for each corruption and one for their mean, with a column for each method."""
    model = timm.create_model(MODEL, pretrained=True).eval().to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
    print_header("Top-1", *methods)
    rows = []
    for corruption_index, corruption in enumerate(COMMON):
        is_correct = []
        for index in range(corruption_index * image_count, (corruption_index + 1) * image_count):
            path = paths[index % len(paths)]
            image = load_corrupted_image(path, corruption)
            restored = torch.cat([method(image) for method in methods.values()])
            is_correct.append(model((restored - mean) / std).argmax(1) == int(path.stem))
        rows.append(100 * torch.stack(is_correct).float().mean(0))
        print_row(corruption, *(f"{value:.0f}" for value in rows[-1]))
    print_row(f"mean of {image_count * len(COMMON)}", *(f"{value:.1f}" for value in torch.stack(rows).mean(0)))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    parser.add_argument("--per-corruption", type=int, default=40, help="the number of images for each corruption")
    parser.add_argument("--weights", help="a weights file that replaces the pretrained weights")
    parser.add_argument("--peer", help="file.py:function that returns another restorer")
    arguments = parser.parse_args()
    restorers = {"degraded": Restorer("none"), "default": Restorer(weights=arguments.weights)}
    if arguments.peer:
        restorers[arguments.peer.rpartition(":")[2]] = call_factory(arguments.peer)
    with torch.inference_mode():
        print_accuracies(sorted(arguments.images.glob("*/*.jpg")), arguments.per_corruption, restorers)


if __name__ == "__main__":
    main()
