"""OpenAI's ADM checkpoint files (Dhariwal and Nichol 2021), such as `256x256_diffusion_uncond.pt`, DDA's prior."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fdd.diffusion.prior import DiffusersNoisePredictor, Prior
from fdd.diffusion.schedule import make_linear_alpha_bars
from fdd.errors import PriorError, import_optional

HEAD_CHANNELS = 64
TRAINED_SIZE = 256
LAYER_NAMES = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
    "norm": "group_norm",
    "proj_out": "to_out.0",
}
TOP_LEVEL_NAMES = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}


def load_adm(path: Path, dtype: torch.dtype = torch.float32) -> Prior:
    """Load the checkpoint, with `weights_only`, into the equivalent `diffusers.UNet2DModel`."""
    try:
        state = torch.load(path, "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, ValueError, pickle.UnpicklingError) as error:
        raise PriorError(f"{path} is not a PyTorch checkpoint of plain tensors") from error
    if not isinstance(state, Mapping) or "input_blocks.0.0.weight" not in state:
        raise PriorError(f"{path} is not an ADM checkpoint")
    if "label_emb.weight" in state:
        raise PriorError(f"{path} is class-conditional; use an unconditional checkpoint")
    try:
        unet = build_adm_unet(state)
    except (KeyError, IndexError, ValueError, RuntimeError) as error:
        raise PriorError(f"{path} does not have the architecture of ADM's unconditional 256x256 model") from error
    predict = DiffusersNoisePredictor(torch.nn.Module.to(unet, dtype), make_linear_alpha_bars())
    multiple = 2 ** (len(unet.down_blocks) - 1)
    return Prior(predict, predict.alpha_bars, tile=(TRAINED_SIZE, TRAINED_SIZE), multiple=multiple)


def build_adm_unet(state: Mapping[str, Tensor]) -> Any:
    """Build the network from the tensor shapes in `state`, and load it strictly: no key may be missing or unused."""
    # In the decoder, a block ends a level if it has a second residual module, the upsampler.
    level_count = 1 + sum(bool(re.fullmatch(r"output_blocks\.\d+\.[12]\.in_layers\.0\.weight", key)) for key in state)
    blocks_per_level = len({key.split(".")[1] for key in state if key.startswith("input_blocks.")}) // level_count
    first_blocks = [f"input_blocks.{1 + level * blocks_per_level}" for level in range(level_count)]
    has_attention = [f"{block}.1.qkv.weight" in state for block in first_blocks]
    down_block_types = ["AttnDownBlock2D" if flag else "ResnetDownsampleBlock2D" for flag in has_attention]
    up_block_types = ["AttnUpBlock2D" if flag else "ResnetUpsampleBlock2D" for flag in reversed(has_attention)]
    with torch.device("meta"):
        unet = import_optional("diffusers", "priors").UNet2DModel(
            out_channels=len(state["out.2.weight"]),
            block_out_channels=[len(state[f"{block}.0.in_layers.2.weight"]) for block in first_blocks],
            layers_per_block=blocks_per_level - 1,
            down_block_types=down_block_types,
            up_block_types=up_block_types,
            attention_head_dim=HEAD_CHANNELS,
            attn_norm_num_groups=32,
            resnet_time_scale_shift="scale_shift",
            downsample_type="resnet",
            upsample_type="resnet",
        )
    converted: dict[str, Tensor] = {}
    for key, tensor in state.items():
        converted |= _convert_tensor(key, tensor, blocks_per_level)
    unet.load_state_dict(converted, assign=True)
    return unet


def _convert_tensor(key: str, tensor: Tensor, blocks_per_level: int) -> dict[str, Tensor]:
    module, _, parameter_name = key.rpartition(".")
    if module in TOP_LEVEL_NAMES:
        return {f"{TOP_LEVEL_NAMES[module]}.{parameter_name}": tensor}
    section, *path = module.split(".")
    block = 0 if section == "middle_block" else int(path.pop(0))
    module_index, layer = int(path[0]), ".".join(path[1:])
    group = "attentions" if layer in ("norm", "qkv", "proj_out") else "resnets"
    if section == "middle_block":
        prefix = f"mid_block.{group}.{module_index // 2}"
    elif section == "input_blocks":
        level, index = divmod(block - 1, blocks_per_level)
        prefix = f"down_blocks.{level}." + ("downsamplers.0" if index == blocks_per_level - 1 else f"{group}.{index}")
    else:
        level, index = divmod(block, blocks_per_level)
        prefix = f"up_blocks.{level}." + ("upsamplers.0" if module_index and group == "resnets" else f"{group}.{index}")
    if group == "attentions" and tensor.ndim == 3:
        tensor = tensor[..., 0]
    if layer != "qkv":
        return {f"{prefix}.{LAYER_NAMES[layer]}.{parameter_name}": tensor}
    # ADM packs the projections as (heads, 3, 64), not (3, heads, 64).
    projections = tensor.unflatten(0, (-1, 3, HEAD_CHANNELS)).unbind(1)
    return {
        f"{prefix}.to_{name}.{parameter_name}": value.flatten(0, 1)
        for name, value in zip("qkv", projections, strict=True)
    }
