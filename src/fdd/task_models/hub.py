"""Models from transformers and timm, by name or directory, each with its published preprocessing."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fdd.errors import ModelError, import_optional
from fdd.task_models.fingerprint import compute_module_digest
from fdd.task_models.model import TaskModel, list_class_names, normalize_images
from fdd.task_models.processor import Processor

AUTO_CLASSES = {
    "segmentation": "AutoModelForSemanticSegmentation",
    "depth": "AutoModelForDepthEstimation",
    "classification": "AutoModelForImageClassification",
    "detection": "AutoModelForObjectDetection",
}


def load_hub_model(name: str, task: str | None, device: torch.device) -> TaskModel:
    """Load `timm/NAME` or a bare `NAME` with timm, and any other name or directory with transformers."""
    try:
        if not Path(name).is_dir() and "/" not in name.removeprefix("timm/"):
            return _load_timm_model(name.removeprefix("timm/"), task, device)
        return _load_transformers_model(name, task, device)
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"'{name}' cannot be loaded as a {task or 'vision'} model: {str(error).strip().splitlines()[0]}"
        ) from error


def _load_timm_model(name: str, task: str | None, device: torch.device) -> TaskModel:
    timm = import_optional("timm", "models")
    if task not in (None, "classification"):
        raise ValueError("timm models support only task='classification'")
    module = timm.create_model(name, pretrained=True).eval().to(device, memory_format=torch.channels_last)
    config = timm.data.resolve_model_data_config(module)
    height, width = config["input_size"][1:]

    def run(images: Tensor) -> Tensor:
        # An image that has the model's input size, as in ImageNet-C, is already resized and cropped.
        if images.shape[-2:] != (height, width):
            scale = max(height / images.shape[-2], width / images.shape[-1]) / config["crop_pct"]
            size = [round(length * scale) for length in images.shape[-2:]]
            top, left = (size[0] - height) // 2, (size[1] - width) // 2
            images = functional.interpolate(images, size, mode=config["interpolation"], antialias=True).clamp(0, 1)
            images = images[..., top : top + height, left : left + width]
        return module(normalize_images(images, config["mean"], config["std"]))

    names = timm.data.ImageNetInfo().label_descriptions() if module.num_classes == 1000 else ()
    fingerprint = partial(compute_module_digest, repr((timm.__version__, name, config)), module)
    return TaskModel(task, run, module, names, fingerprint=fingerprint)


def _load_transformers_model(name: str, task: str | None, device: torch.device) -> TaskModel:
    transformers = import_optional("transformers", "models")
    if task is None:
        architectures = "".join(transformers.AutoConfig.from_pretrained(name).architectures or ())
        suffixes = {task: class_name.removeprefix("AutoModel") for task, class_name in AUTO_CLASSES.items()}
        task = next((task for task, suffix in suffixes.items() if suffix in architectures), None)
    auto_class = getattr(transformers, AUTO_CLASSES.get(task or "", "AutoModel"))
    module, loading_info = auto_class.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    missing_keys = [
        key for key in loading_info["missing_keys"] if "num_batches_tracked" not in key and "fusion_stage" not in key
    ]
    if missing_keys:
        raise ValueError(f"the checkpoint has no trained weights for {min(missing_keys)}")
    module.eval().to(device)
    config = module.config
    image_processor = transformers.AutoImageProcessor.from_pretrained(name)
    processor = Processor(image_processor, task)
    description = repr((transformers.__version__, config.to_json_string(), image_processor.to_json_string()))
    return TaskModel(
        task,
        lambda images: module(pixel_values=processor.preprocess(images)),
        module,
        names=list_class_names(config.id2label),
        depth_output=_infer_depth_output(config),
        postprocess=processor.postprocess,
        class_count=max(config.id2label) + 1,
        fingerprint=partial(compute_module_digest, description, module),
    )


def _infer_depth_output(config: Any) -> str:
    if config.model_type == "dpt":
        # Intel's models (ViT, BEiT and Swin backbones) are MiDaS. Meta's (DINOv2) were trained on depth in meters.
        return "depth" if getattr(config.backbone_config, "model_type", "").startswith("dinov2") else "relative"
    return "relative" if getattr(config, "depth_estimation_type", "") == "relative" else "depth"
