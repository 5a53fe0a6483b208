"""Priors from diffusers: any unconditional pixel-space model, from the Hugging Face Hub or from a directory."""

import json
from pathlib import Path
from typing import Any

import torch

from fdd.diffusion.prior import DiffusersNoisePredictor, Prior
from fdd.errors import PriorError, import_optional

LATENT_COMPONENTS = {"vae", "vqvae", "movq", "vqgan"}
CONDITIONING_KEYS = ("cross_attention_dim", "class_embed_type", "num_class_embeds")
SCHEDULE_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
)


def load_diffusers(source: str, dtype: torch.dtype = torch.float32) -> Prior:
    """Load the model `source`. Raise `PriorError`, before downloading weights, if its configs are unsupported."""
    diffusers = import_optional("diffusers", "priors")
    directory = _fetch_config_directory(source)
    subdirectory = "unet" if (directory / "unet").is_dir() else ""
    pipeline = _read_json(directory / "model_index.json")
    config = _read_json(directory / subdirectory / "config.json")
    schedule = _read_json(directory / "scheduler/scheduler_config.json") or _read_json(
        directory / "scheduler_config.json"
    )
    if reason := _find_incompatibility(pipeline, config, schedule):
        raise PriorError(f"{source} cannot be used as a prior: {reason}")
    try:
        unet = diffusers.UNet2DModel.from_pretrained(source, subfolder=subdirectory)
    except (OSError, ValueError, RuntimeError) as error:
        raise PriorError(f"{source}: its weights cannot be loaded ({str(error).splitlines()[0]})") from error
    scheduler_options = {key: schedule[key] for key in SCHEDULE_KEYS if key in schedule}
    alpha_bars = diffusers.DDPMScheduler(**scheduler_options).alphas_cumprod
    predict = DiffusersNoisePredictor(
        torch.nn.Module.to(unet, dtype), alpha_bars, schedule.get("prediction_type", "epsilon")
    )
    size = config.get("sample_size") or 256
    height, width = (size, size) if isinstance(size, int) else size
    return Prior(predict, alpha_bars, tile=(height, width), multiple=max(height, width))


def _fetch_config_directory(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    hub = import_optional("huggingface_hub", "priors")
    try:
        return Path(hub.snapshot_download(source, allow_patterns=["model_index.json", "*config.json"]))
    except (OSError, ValueError) as error:
        raise PriorError(
            f"'{source}' is not a file, a directory or an accessible Hugging Face Hub model ({type(error).__name__})"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise PriorError(f"{path} is not valid JSON: {error}") from error


def _find_incompatibility(pipeline: dict[str, Any], config: dict[str, Any], schedule: dict[str, Any]) -> str | None:
    if LATENT_COMPONENTS & pipeline.keys():
        return "it is a latent diffusion model, and the filters operate on pixels"
    if "text_encoder" in pipeline or any(config.get(key) for key in CONDITIONING_KEYS):
        return "it is conditional on text or a class, and neither is available at test time"
    if config.get("_class_name") != "UNet2DModel":
        return "it has no diffusers UNet2DModel"
    if config.get("in_channels", 3) != 3 or config.get("out_channels", 3) not in (3, 6):
        return f"it takes {config.get('in_channels')} channels, not RGB pixels, so it is latent, conditional or gray"
    if not {"beta_schedule", "trained_betas"} & schedule.keys():
        return "it has no scheduler_config.json with a DDPM noise schedule"
    return None
