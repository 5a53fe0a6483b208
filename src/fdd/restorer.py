"""The public `Restorer` class, its streams, and its options."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fdd.backend import Analysis, Backend, Restoration, StreamStep
from fdd.diffusion.backend import DiffusionBackend
from fdd.diffusion.guided import make_guided_diffusion
from fdd.diffusion.guides import LONG_STEP_RULE
from fdd.diffusion.presets import MARGIN_PRESETS, METHODS, PRESETS, GuideFactory
from fdd.diffusion.prior import Prior
from fdd.diffusion.sampling import NoisePredictor
from fdd.diffusion.schedule import RESPACED_STEPS
from fdd.diffusion.yfpn import YFPN
from fdd.errors import ImageError, SettingError
from fdd.fast.backend import load_backend
from fdd.fast.gated import GatedBackend
from fdd.fast.pipeline import DEFAULT_THRESHOLD
from fdd.fast.temporal import TemporalStream
from fdd.media.conversion import ImageLike, StreamUnpacker, unpack_images
from fdd.runtime.devices import select_device
from fdd.runtime.digests import compute_content_digest, compute_digest
from fdd.runtime.weights import PRETRAINED_DIRECTORY

MAX_GUIDANCE_WEIGHT = 1000


class Restorer(nn.Module):
    """Restores degraded images, so that a frozen model works on them again.

    A call takes a (B, 3, H, W) or (3, H, W) tensor, a PIL image or an (H, W, 3) RGB array, of any size, with floats in
    [0, 1], and returns the same type, dtype and device. Apply it before any normalization. An image's result depends
    only on its pixels and the seed, not on the batch. No gradient flows through it. It can be pickled, and called from
    several threads.

    Args:
        method: "fast", the default; a diffusion method, which is "paper", "learned-low", "fixed-low", "fixed-high",
            "fixed-both", "dda", "ilvr" or "diffpure"; or "none", which returns its input.
        families: for "fast", the degradation families if they are known: "noise", "grain", "digital", "blur",
            "distortion", "weather" or "light". Their experts then run on every image, in this order and at full
            strength, with no gate.
        steps: for a diffusion method, the paper's N, from 1 to 100. The default is the method's own.
        stride: for a diffusion method, take only one in `stride` of those steps, from the same noise level, which is
            `stride` times faster.
        threshold: from 0 to 1. An image whose `damage` is below it is returned bit for bit, and 0 restores every image.
            The default is 0.45 for "fast". Other methods have no gate unless it is set.
        weights: a file from `fdd adapt`, `fdd tune` or `fdd train filters --preset fast`, to replace the pretrained
            weights of "fast" or of the gate.
        prior: for a diffusion method, a file from `fdd train prior`, an ADM checkpoint, a diffusers model name or
            directory, a `Prior`, or a noise prediction function. The default is the small pretrained prior.
        filters: for "paper" and "learned-low", a Y-FPN from `fdd train filters`, to replace the pretrained one.
        guidance: the guidance weight, to replace the method's own: from 0 to 1 for "ilvr", and otherwise up to 1000.
        guide: a function from the input batch, (B, 3, H, W) in [-1, 1], to a `Guide` that replaces the method's own.
        seed: the seed of the diffusion noise, from 0 to 2**63 - 1.
        device: the compute device. The default is CUDA if it is available, and otherwise the CPU.

    Raises:
        FddError: an option is invalid (`SettingError`), or the weights or the prior cannot be loaded (`WeightsError`,
            `PriorError`). The methods that take images raise `ImageError` for an invalid one.

    >>> noisy = (torch.full((1, 3, 64, 64), 0.5) + 0.1 * torch.randn(1, 3, 64, 64)).clamp(0, 1)
    >>> bool(Restorer(families=["noise"])(noisy).std() < noisy.std() / 2)
    True
    """

    def __init__(
        self,
        method: str = "fast",
        *,
        families: str | Sequence[str] | None = None,
        steps: int | None = None,
        stride: int | None = None,
        threshold: float | None = None,
        weights: str | Path | None = None,
        prior: str | Path | Prior | NoisePredictor | None = None,
        filters: str | Path | YFPN | None = None,
        guidance: float | None = None,
        guide: GuideFactory | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        self.families = (families,) if isinstance(families, str) else tuple(families or ())
        guided_options: dict[str, Any] = {
            "stride": stride,
            "prior": prior,
            "filters": filters,
            "guidance": guidance,
            "guide": guide,
        }
        validate_options(
            method,
            self.families,
            steps=steps,
            threshold=threshold,
            seed=seed,
            guided_options=guided_options,
            weights=weights,
        )
        self.method, self.seed = method, seed
        self.threshold = DEFAULT_THRESHOLD if threshold is None and method == "fast" else threshold
        with torch.inference_mode(False):
            self.device_anchor = nn.Buffer(torch.empty(0, device=select_device(device)), persistent=False)
            self.backend = Backend()
            if method in PRESETS:
                diffusion = make_guided_diffusion(method, steps=steps, seed=seed, device=self.device, **guided_options)
                self.backend = DiffusionBackend(diffusion)
            if self.threshold is not None:
                fast_backend = load_backend(weights, self.device, self.threshold, self.families)
                self.backend = fast_backend if method == "fast" else GatedBackend(self.backend, fast_backend)
            self.to(self.device).eval()
        self.steps = self.backend.steps
        self.analyzer: Backend | None = None  # loaded on first use, if the method computes no analysis
        self.register_state_dict_post_hook(_make_contiguous)

    @property
    def device(self) -> torch.device:
        """The compute device. `to` changes it."""
        return self.device_anchor.device

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode whatever `mode` is: a restorer is frozen, even inside a model that is training."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Apply a parent module's device changes, but not casts such as `.half()`: each network has its own dtype.
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)

    def forward(self, images: ImageLike) -> ImageLike:
        """Return `images`, restored where they are degraded, with the same type, dtype and device.

        The input is not modified. An image that is not restored is returned as an exact copy.
        """
        batch, repack = unpack_images(images, self.device)
        with _disable_grad_and_autocast(self.device):
            result = self.backend.restore(batch)
        return _merge_results(images, result.images, result.repaired, repack)

    def restore(self, images: ImageLike) -> Restoration:
        """Restore `images` as a call does, and return a `Restoration`.

        It has the result as a float32 batch on the restorer's device, with each image's degradation score and plan.
        """
        batch = unpack_images(images, self.device).batch
        with _disable_grad_and_autocast(self.device):
            return self.backend.restore(batch)

    def analyze(self, images: ImageLike) -> Analysis:
        """Return an `Analysis` of each image's degradation score and conditions, without restoring it.

        A method with no gate loads the pretrained gate on the first call.
        """
        batch = unpack_images(images, self.device).batch
        with _disable_grad_and_autocast(self.device):
            if (analysis := self.backend.analyze(batch)) is None:
                self.analyzer = self.analyzer or load_backend(None, self.device, DEFAULT_THRESHOLD)
                analysis = self.analyzer.analyze(batch)
        assert analysis is not None
        return analysis

    def damage(self, images: ImageLike) -> Tensor:
        """Return the (B,) degradation scores: near 0 if clean, about 0.5 for the mildest, and near 1 for the worst.

        They are on the device of `images` if that is a tensor, and otherwise on the CPU.
        """
        return self.analyze(images).damage.to(images.device if isinstance(images, Tensor) else "cpu")

    def open_stream(self, channel_order: str = "rgb", *, temporal: bool = False) -> "FrameStream":
        """Return a `FrameStream` for one camera's consecutive frames.

        Args:
            channel_order: "rgb" or "bgr", for both input and output frames.
            temporal: fuse noisy, dark and foggy frames with earlier frames. This requires OpenCV.
        """
        return FrameStream(self, channel_order, temporal)

    def stream(self, frames: Iterable[ImageLike], *, temporal: bool = False) -> Iterator[ImageLike]:
        """Lazily restore one camera's consecutive RGB `frames`, and yield each in the type of its input.

        With "fast", the plan and the tone are smoothed over time, and reset at a scene cut. No delay is added. Pixels
        are mixed between frames only with `temporal`, which is as in `open_stream`.
        """
        return map(self.open_stream(temporal=temporal).restore_frames, frames)


class FrameResult(NamedTuple):
    """The result of `FrameStream.step`. With the gate of "fast", the analysis is smoothed over the last few frames.

    Attributes:
        image: the output frame, with the type and channel order of the input.
        repaired: False if the frame is returned unchanged.
        damage: the degradation score in [0, 1].
        conditions: a mapping from the name of each detected condition to its probability, as in `Analysis`.
    """

    image: Any
    repaired: bool
    damage: float
    conditions: dict[str, float]


class FrameStream:
    """The restoration state of one camera, from `Restorer.open_stream`.

    Use one stream for each camera. A frame that raises `ImageError` leaves the state unchanged.
    """

    def __init__(self, restorer: Restorer, channel_order: str, temporal: bool = False) -> None:
        if channel_order not in ("rgb", "bgr"):
            raise SettingError(f"channel_order must be 'rgb' or 'bgr', got {channel_order!r}")
        self.restorer = restorer
        self.is_bgr = channel_order == "bgr"
        self.unpacker = StreamUnpacker()
        self.restore_frame = restorer.backend.open_stream()
        if temporal:
            self.restore_frame = TemporalStream(self.restore_frame, restorer.analyze)

    def step(self, frame: ImageLike) -> FrameResult:
        """Restore and analyze the next `frame`, which is one image of any type that a `Restorer` takes."""
        batch, repack = self._unpack(frame)
        if len(batch) != 1:
            raise ImageError(f"step takes one frame, got a batch of {len(batch)}")
        image, (step,) = self._restore_batch(frame, batch, repack)
        analysis = step.analysis or self.restorer.analyze(batch)
        return FrameResult(image, step.is_restored, float(analysis.damage), analysis.conditions[0])

    def restore_frames(self, frames: ImageLike) -> ImageLike:
        """Restore the next frame, or a batch of consecutive frames, and return only the pixels."""
        return self._restore_batch(frames, *self._unpack(frames))[0]

    def _unpack(self, frames: ImageLike) -> tuple[Tensor, Callable[[Tensor], Any]]:
        batch, repack = self.unpacker.unpack(frames, self.restorer.device)
        if self.is_bgr:
            return batch.flip(1), lambda result: repack(result.flip(1))
        return batch, repack

    def _restore_batch(
        self, frames: ImageLike, batch: Tensor, repack: Callable[[Tensor], Any]
    ) -> tuple[ImageLike, list[StreamStep]]:
        with _disable_grad_and_autocast(batch.device):
            steps = [self.restore_frame(frame[None]) for frame in batch]
        is_restored = torch.tensor([step.is_restored for step in steps])
        restored = torch.cat([step.frame for step in steps]) if is_restored.any() else batch
        return _merge_results(frames, restored, is_restored, repack), steps


@dataclass(frozen=True)
class Settings:
    """The options of a `Restorer` as immutable data, to send to a worker or to check whether an output is up to date.

    Each field is the `Restorer` argument of that name, with `weights`, `prior` and `filters` as paths or model names.
    The exception is `temporal`, which is the argument of `Restorer.open_stream` for video files.
    """

    method: str = "fast"
    steps: int | None = None
    threshold: float | None = None
    weights: str | None = None
    prior: str | None = None
    filters: str | None = None
    guidance: float | None = None
    seed: int = 0
    device: str = "auto"
    families: tuple[str, ...] = ()
    stride: int | None = None
    temporal: bool = False

    def restorer(self) -> Restorer:
        """Build a `Restorer` with these options."""
        return Restorer(**{name: value for name, value in asdict(self).items() if name != "temporal"})

    def fingerprint(self) -> str:
        """Return a hash of what determines the results: the options except `device`, the weights, and the release."""
        sources = {"fast": self.weights} if self.method == "fast" or self.threshold is not None else {}
        if self.method in PRESETS:
            sources |= {"prior": self.prior, "filters": self.filters}
        content_digests = [
            compute_content_digest(source or PRETRAINED_DIRECTORY / f"{kind}.safetensors")
            for kind, source in sources.items()
        ]
        defaults = (PRESETS[self.method], MARGIN_PRESETS[self.method]) if self.method in PRESETS else DEFAULT_THRESHOLD
        options = self.method, self.steps, self.threshold, self.guidance, self.seed, self.families
        parts = [version("fdd-adapt"), *options, content_digests, defaults]
        if self.stride:
            parts += [self.stride, LONG_STEP_RULE]
        if self.temporal:
            parts.append("temporal")
        return compute_digest(*parts)


@contextmanager
def _disable_grad_and_autocast(device: torch.device) -> Iterator[None]:
    """Disable gradients and the caller's autocast: each network has its own dtype."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _merge_results(
    images: ImageLike, restored: Tensor, is_restored: Tensor, repack: Callable[[Tensor], Any]
) -> ImageLike:
    """Return `restored` in the type of `images`, with an exact copy of each image that was not restored."""
    if not is_restored.any():
        return images.detach().clone() if isinstance(images, Tensor) else images.copy()
    result = repack(restored)
    if isinstance(images, Tensor) and not is_restored.all():
        # The round trip through float32 would change float64 values.
        result[~is_restored] = images.detach()[~is_restored]
    return result


def _make_contiguous(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """Make the tensors of a state dict contiguous: safetensors cannot save channels-last convolution weights."""
    state.update({name: tensor.contiguous() for name, tensor in state.items() if name.startswith(prefix)})


def validate_options(
    method: str,
    families: Sequence[str] = (),
    steps: int | None = None,
    threshold: float | None = None,
    seed: int = 0,
    guided_options: Mapping[str, Any] | None = None,
    weights: str | Path | None = None,
) -> None:
    """Raise `SettingError` for `Restorer` options that are out of range or incompatible, without loading a file.

    `guided_options` has those that only diffusion methods take: "stride", "prior", "filters", "guidance" and "guide".
    """
    if method not in METHODS:
        raise SettingError(f"unknown method '{method}'; choose from {', '.join(METHODS)}")
    if steps is not None and not (isinstance(steps, int) and 0 <= steps <= RESPACED_STEPS):
        raise SettingError(f"steps must be an integer from 0 to {RESPACED_STEPS}, got {steps}")
    if families and (method != "fast" or threshold is not None):
        raise SettingError(
            f"families={tuple(families)} requires method='fast' and threshold=None, "
            f"got method='{method}' and threshold={threshold}"
        )
    if steps and method == "fast":
        raise SettingError(f"method='fast' takes no diffusion steps, got steps={steps}; omit it, or use method='paper'")
    if threshold is not None and not 0 <= threshold <= 1:
        raise SettingError(f"threshold must be from 0 (restore every image) to 1 (restore none), got {threshold}")
    if not 0 <= seed < 2**63:
        raise SettingError(f"seed must be from 0 to 2**63 - 1, got {seed}")
    options = {name: value for name, value in (guided_options or {}).items() if value is not None}
    if options and method not in PRESETS:
        raise SettingError(f"method='{method}' takes no {next(iter(options))}; use a diffusion method, such as 'paper'")
    if weights is not None and method != "fast" and threshold is None:
        raise SettingError(f"weights requires method='fast' or a threshold, got method='{method}' and threshold=None")
    if method in PRESETS:
        _validate_diffusion_options(method, steps, options)


def _validate_diffusion_options(method: str, steps: int | None, options: Mapping[str, Any]) -> None:
    """Validate the `guided_options` of a diffusion method. `options` has only those that are not None."""
    preset = PRESETS[method]
    if steps == 0:
        raise SettingError(f"method='{method}' requires at least one step, got steps=0")
    stride = options.get("stride", 1)
    if not (isinstance(stride, int) and stride >= 1):
        raise SettingError(f"stride must be an integer of at least 1, got {stride}")
    if "filters" in options and ("guide" in options or not preset.is_learned):
        raise SettingError(f"filters requires method='paper' or 'learned-low', and guide=None; got method='{method}'")
    if "guidance" in options:
        if "guide" in options or not preset.bands:
            raise SettingError("guidance cannot be combined with method='diffpure' or with a custom guide")
        max_weight = 1 if preset.swaps else MAX_GUIDANCE_WEIGHT
        if not 0 <= options["guidance"] <= max_weight:
            raise SettingError(f"guidance must be from 0 to {max_weight}, got {options['guidance']}")
