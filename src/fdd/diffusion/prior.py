"""A common interface to diffusion models, for any image size."""

import torch
from torch import Tensor, nn

from fdd.diffusion.sampling import NoisePredictor
from fdd.diffusion.schedule import make_linear_alpha_bars
from fdd.ops.tiling import blend_tiles, round_up

PIXELS_PER_CALL = 2**15


class Prior(nn.Module):
    """A noise predictor with its schedule, to pass as `Restorer(prior=...)`.

    A call takes (B, 3, H, W) of any size and (B,) timesteps, and pads or tiles the input for `predict`.

    Args:
        predict: maps a noisy batch, on the scale of images in [-1, 1], and its (B,) timesteps to the noise, optionally
            followed by ADM's three variance channels. It must be differentiable if the guide's `needs_gradient` is set.
        alpha_bars: the (T,) cumulative alphas that it was trained with. The default is DDPM's linear schedule.
        tile: its maximum input (height, width). Larger images are split into overlapping tiles, blended at each step.
        multiple: the number that must divide its input's height and width. Inputs are padded to that by reflection.
        has_margin: whether it expects more noise than the schedule's. The default guidance is then stronger.
    """

    def __init__(
        self,
        predict: NoisePredictor,
        alpha_bars: Tensor | None = None,
        tile: tuple[int, int] = (1024, 1024),
        multiple: int = 1,
        has_margin: bool = False,
    ) -> None:
        super().__init__()
        self.predict = predict
        self.alpha_bars = make_linear_alpha_bars() if alpha_bars is None else alpha_bars
        self.tile, self.multiple, self.has_margin = tile, multiple, has_margin

    def forward(self, noisy: Tensor, timestep: Tensor, tile_divisor: int = 1) -> Tensor:
        """Return the prediction. To save memory, `tile_divisor` divides the tile size, as far as `multiple` allows."""
        height, width = (
            min(max_size, round_up(min(size, max_size // tile_divisor), self.multiple))
            for size, max_size in zip(noisy.shape[-2:], self.tile, strict=True)
        )

        def predict_tiles(tiles: Tensor) -> Tensor:
            return self.predict(tiles, timestep.repeat_interleave(len(tiles) // len(noisy))).float()

        tiles_per_call = max(1, PIXELS_PER_CALL // (height * width * tile_divisor**2))
        return blend_tiles(predict_tiles, noisy, (height, width), tiles_per_call)


class DiffusersNoisePredictor(nn.Module):
    """Wraps a `diffusers.UNet2DModel` as a noise predictor, for any `prediction_type`."""

    def __init__(self, unet: nn.Module, alpha_bars: Tensor, prediction_type: str = "epsilon") -> None:
        super().__init__()
        self.unet = unet.eval().requires_grad_(False)
        self.prediction_type = prediction_type
        self.alpha_bars = nn.Buffer(alpha_bars.float(), persistent=False)

    def forward(self, noisy: Tensor, timestep: Tensor) -> Tensor:
        dtype = next(self.unet.parameters()).dtype
        output = self.unet(noisy.to(dtype, memory_format=torch.channels_last), timestep).sample.float()
        if self.prediction_type == "epsilon":
            return output
        alpha_bar = self.alpha_bars[timestep][:, None, None, None]
        if self.prediction_type == "sample":
            noise = (noisy - alpha_bar.sqrt() * output[:, :3]) / (1 - alpha_bar).sqrt()
        else:
            noise = alpha_bar.sqrt() * output[:, :3] + (1 - alpha_bar).sqrt() * noisy
        return torch.cat([noise, output[:, 3:]], 1)
