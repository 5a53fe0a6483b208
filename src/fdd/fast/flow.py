"""Dense optical flow, from the OpenCV that the user has installed."""

import importlib
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from fdd.errors import MissingExtraError
from fdd.ops.color import compute_luma
from fdd.ops.pyramid import resize_like

MIN_FLOW_SIZE = 16  # DIS needs enough pixels for its 8x8 patches along each axis
MAX_FLOW_SIZE = 480  # DIS runs on the CPU, so its input size is bounded


def import_opencv() -> ModuleType:
    """Return `cv2`, or raise `MissingExtraError`. No extra installs it, because its builds overwrite each other."""
    try:
        return importlib.import_module("cv2")
    except ImportError as error:
        raise MissingExtraError(
            f"temporal fusion requires OpenCV, and importing cv2 failed ({' '.join(str(error).split())}); "
            "if no OpenCV build is installed, run pip install opencv-python-headless"
        ) from error


def estimate_flow(current: Tensor, previous: Tensor) -> Tensor:
    """Return the (1, 2, H, W) offsets in x and y from each pixel of `current` to its position in `previous`.

    Both are (1, 3, H, W) in [0, 1]. The offsets are in the units of `grid_sample`, in which W and H are 2.
    """
    cv2 = import_opencv()
    scale = min(0.5, MAX_FLOW_SIZE / max(current.shape[-2:]))
    height, width = (max(MIN_FLOW_SIZE, round(length * scale)) for length in current.shape[-2:])
    gray = functional.interpolate(compute_luma(torch.cat([current, previous])), (height, width), mode="area")
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(0)
    pixels = (255 * gray[:, 0]).round().clamp(0, 255).byte().cpu().contiguous().numpy()
    flow = torch.from_numpy(estimator.calc(pixels[0], pixels[1], None))
    flow = flow * flow.new_tensor([2 / width, 2 / height])
    return resize_like(flow.permute(2, 0, 1)[None].to(current.device), current)


def warp_image(image: Tensor, flow: Tensor, mode: str = "bicubic", padding_mode: str = "border") -> Tensor:
    """Sample (1, C, H, W) at the offsets that `estimate_flow` returned."""
    identity = torch.eye(2, 3, device=flow.device, dtype=flow.dtype)[None]
    grid = functional.affine_grid(identity, list(image.shape), align_corners=False) + flow.permute(0, 2, 3, 1)
    return functional.grid_sample(image, grid, mode, padding_mode, align_corners=False)
