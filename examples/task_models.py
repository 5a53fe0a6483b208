"""Loaders for the paper's task models that are not on a hub: `fdd evaluate --model examples/task_models.py:NAME`.

Each docstring names the options that the model needs. Copy a loader, and set the path of your own checkpoint.
"""

import os

import torch
from torch import Tensor, nn
from torchvision.models.segmentation import deeplabv3_resnet101


def deeplabv3() -> nn.Module:
    """Load DeepLabV3-R101 for Cityscapes from the state dict at $DEEPLABV3. Pass `--normalise imagenet`.

    torchvision's own weights predict Pascal VOC's 21 classes, and are rejected on Cityscapes.
    """
    state = torch.load(os.environ["DEEPLABV3"], "cpu", weights_only=True)
    model = deeplabv3_resnet101(weights_backbone=None, num_classes=19, aux_loss=False)
    model.load_state_dict({name: value for name, value in state.items() if not name.startswith("aux_classifier")})
    return model


class EncoderDecoder(nn.Module):
    """Monodepth2's two modules as one. The decoder returns a sigmoid at four scales, under the keys ("disp", scale).

    Return `EncoderDecoder(encoder, decoder)` from a function in a file beside its `networks` package, and pass
    `--size 640x192 --depth-output monodepth2`. The encoder normalizes its own input.
    """

    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, images: Tensor) -> dict[tuple[str, int], Tensor]:
        return self.decoder(self.encoder(images))
