"""Each source of task models applies its preprocessing once. Models that are not from the hub have random weights."""

import hashlib

import numpy as np
import pytest
import timm
import torch
import transformers
from conftest import ROOT, stack_images
from onnx import TensorProto, helper, save_model
from PIL import Image
from torch import nn
from torchvision.models.segmentation import deeplabv3_resnet101

from fdd.diffusion.small import SmallPrior, SmallPriorConfig
from fdd.errors import ModelError, SettingError
from fdd.evaluation.adaptation import ensemble_logits, run_diffusion_tta, run_pgd_attack, run_tent
from fdd.task_models.fingerprint import compute_module_digest
from fdd.task_models.preprocessing import Preprocessing
from fdd.task_models.sources import compute_model_fingerprint, load_model

CPU = torch.device("cpu")


def load_cpu_model(source, task, **preprocessing):
    return load_model(source, task, CPU, Preprocessing(**preprocessing))


@pytest.mark.slow
@torch.no_grad()
def test_timm_preprocessing_matches_timm_and_skips_an_image_of_the_input_size(hub, clean_image):
    model = load_cpu_model(hub("timm/resnet18.a1_in1k"), "classification")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.module))
    expected = model.module(transform(Image.fromarray(clean_image))[None])
    assert torch.corrcoef(torch.cat([model(stack_images(clean_image)), expected]))[0, 1] > 0.99
    cropped = torch.rand(1, 3, 224, 224)
    torch.testing.assert_close(model(cropped), model.module(transform.transforms[-1](cropped)), atol=1e-4, rtol=0)
    assert model.names[int(expected.argmax())].startswith(("espresso", "cup"))


@torch.no_grad()
def test_transformers_preprocessing_matches_the_image_processor(tmp_path, clean_image):
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, image_size=32, num_labels=5
    )
    network = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = network(**processor(Image.fromarray(clean_image), return_tensors="pt")).logits
    torch.testing.assert_close(
        load_cpu_model(tmp_path, "classification")(stack_images(clean_image)), expected, atol=2e-3, rtol=0
    )
    with pytest.raises(SettingError, match="its own preprocessing"):
        load_cpu_model(tmp_path, "classification", normalise="imagenet")
    with pytest.raises(ModelError, match="cannot be loaded as a segmentation model"):
        load_cpu_model(tmp_path, "segmentation")


def test_segformer_logits_are_differentiable(tmp_path, clean_image):
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=16, num_labels=19
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    image = stack_images(clean_image).requires_grad_()
    logits = load_cpu_model(tmp_path, "segmentation")(image)
    assert logits.shape == (1, 19, 16, 16)
    assert torch.autograd.grad(logits.sum(), image)[0].abs().sum() > 0


TINY_ENCODER = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
BACKBONE_STAGES = {"out_indices": [1, 2, 3, 4], "reshape_hidden_states": False}


def save_hub_model(directory, network, processor):
    """Save `network` and `processor`, with weights reinitialized large enough for the output to depend on the input."""
    for name, parameter in network.named_parameters():
        if parameter.ndim > 1:
            nn.init.kaiming_normal_(parameter)
        elif name.endswith("bias"):
            nn.init.constant_(parameter, 0.1)
    network.eval().save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def assert_outputs_close(actual, expected):
    assert expected.std() > 0
    torch.testing.assert_close(actual, expected, atol=0.02 * float(expected.std()), rtol=0.01)


@torch.no_grad()
def test_depth_pro_outputs_depth_and_not_inverse_depth(tmp_path, clean_image):
    encoder = {"model_type": "dinov2", "image_size": 16, "patch_size": 4, **TINY_ENCODER}
    config = transformers.DepthProConfig(
        patch_size=16,
        fusion_hidden_size=8,
        intermediate_hook_ids=[1],
        intermediate_feature_dims=[8],
        scaled_images_ratios=[0.5, 1.0],
        scaled_images_overlap_ratios=[0.0, 0.25],
        scaled_images_feature_dims=[8, 8],
        image_model_config=encoder,
        patch_model_config=encoder,
        fov_model_config=encoder,
    )
    network = transformers.DepthProForDepthEstimation(config)
    processor = transformers.DepthProImageProcessor(size={"height": 64, "width": 64})
    model = load_cpu_model(save_hub_model(tmp_path, network, processor), "depth")
    (expected,) = processor.post_process_depth_estimation(
        network(**processor(clean_image.copy(), return_tensors="pt")), [(150, 225)]
    )
    assert_outputs_close(1 / model(stack_images(clean_image))[0], 1 / expected["predicted_depth"])
    assert model.depth_output == "depth"


@torch.no_grad()
def test_zoedepth_padding_is_removed(tmp_path, clean_image):
    config = transformers.ZoeDepthConfig(
        backbone_config=transformers.Dinov2Config(image_size=64, patch_size=16, **TINY_ENCODER, **BACKBONE_STAGES),
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
        bottleneck_features=8,
        bin_embedding_dim=8,
    )
    network = transformers.ZoeDepthForDepthEstimation(config)
    processor = transformers.ZoeDepthImageProcessor(size={"height": 64, "width": 64})
    model = load_cpu_model(save_hub_model(tmp_path, network, processor), "depth")
    output = network(**processor(clean_image.astype(np.float32), return_tensors="pt"))
    assert_outputs_close(
        model(stack_images(clean_image))[0],
        processor.post_process_depth_estimation(output, [(150, 225)])[0]["predicted_depth"],
    )


@torch.no_grad()
def test_dpt_on_dinov2_takes_padded_0_to_255_input_and_outputs_depth(tmp_path, clean_image):
    backbone = transformers.Dinov2Config(image_size=32, patch_size=16, **TINY_ENCODER, **BACKBONE_STAGES)
    network = transformers.DPTForDepthEstimation(
        transformers.DPTConfig(backbone_config=backbone, neck_hidden_sizes=[8] * 4, fusion_hidden_size=8)
    )
    processor = transformers.DPTImageProcessor(
        do_resize=False, do_rescale=False, do_pad=True, size_divisor=16, image_mean=[120] * 3, image_std=[58] * 3
    )
    model = load_cpu_model(save_hub_model(tmp_path, network, processor), "depth")
    image = clean_image[:50, :84]
    expected = network(**processor(image.astype(np.float32), return_tensors="pt")).predicted_depth
    assert expected.shape == (1, 64, 96)
    assert_outputs_close(model(stack_images(image)), expected[:, 7:57, 6:90])
    assert model.depth_output == "depth"


@torch.no_grad()
def test_mobilevit_input_is_uncropped_and_in_bgr_order(tmp_path, clean_image):
    config = transformers.MobileViTConfig(
        hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7, aspp_out_channels=8, num_labels=3, output_stride=8
    )
    network = transformers.MobileViTForSemanticSegmentation(config)
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 64}, crop_size={"height": 48, "width": 48})
    model = load_cpu_model(save_hub_model(tmp_path, network, processor), "segmentation")
    image = stack_images(clean_image[:64, :128])
    assert_outputs_close(model(image), network(image.flip(1)).logits)


@pytest.mark.slow
@torch.no_grad()
def test_deeplabv3_example_matches_torchvision(tmp_path, monkeypatch):
    network = deeplabv3_resnet101(weights_backbone=None, num_classes=19).eval()
    torch.save(network.state_dict(), tmp_path / "deeplab.pt")
    monkeypatch.setenv("DEEPLABV3", str(tmp_path / "deeplab.pt"))
    model = load_cpu_model(f"{ROOT}/examples/task_models.py:deeplabv3", "segmentation", normalise="imagenet")
    image = torch.rand(1, 3, 32, 32)
    mean, std = (torch.tensor(values)[:, None, None] for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    torch.testing.assert_close(model(image), network((image - mean) / std)["out"])


def test_monodepth2_example_outputs_the_full_scale_disparity(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    (tmp_path / "networks.py").write_text(
        "def decode(x):\n    return {('disp', 3): x[:, :1, ::8], ('disp', 0): x[:, 1:2]}"
    )
    (tmp_path / "model.py").write_text(
        "import networks, task_models, torch\n"
        "def monodepth2():\n    return task_models.EncoderDecoder(torch.nn.Identity(), networks.decode)"
    )
    image = torch.tensor([0.1, 0.2, 0.3]).view(1, 3, 1, 1).expand(1, 3, 75, 248)
    output = load_cpu_model(f"{tmp_path}/model.py:monodepth2", "depth", size="640x192")(image)
    torch.testing.assert_close(output, torch.full((1, 192, 640), 0.2))


def test_fixed_size_onnx_model_gets_resized_and_normalized_input(tmp_path):
    inputs = [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 48, 64])]
    node = helper.make_node("ReduceMean", ["image"], ["out"], axes=[1])
    graph = helper.make_graph([node], "mean", inputs, [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)])
    save_model(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), tmp_path / "mean.onnx"
    )
    output = load_cpu_model(tmp_path / "mean.onnx", "depth", normalise="255")(torch.full((2, 3, 100, 100), 0.2))
    torch.testing.assert_close(output, torch.full((2, 48, 64), 51.0))


@pytest.mark.slow
@torch.no_grad()
def test_detr_box_matches_the_position_of_the_cup(hub, clean_image):
    model = load_cpu_model(hub("facebook/detr-resnet-50"), "detection")
    (boxes,) = model(stack_images(clean_image))
    cups = boxes.select((boxes.scores > 0.7) & (boxes.classes == model.names.index("cup")))
    np.testing.assert_allclose(cups.corners[cups.scores.argmax()], [0.29, 0.04, 0.69, 0.76], atol=0.13)


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("absent.onnx", "no such file"),
        ("model.pt", "file.py:function"),
        (f"{ROOT}/examples/task_models.py:x", "no function"),
    ],
)
def test_load_model_reports_an_invalid_source(source, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        load_cpu_model(source, "depth")


def test_model_digests_hash_the_description_and_then_the_weights(tmp_path):
    module = nn.Linear(2, 1, bias=False)
    weights = module.weight.detach().numpy().tobytes()
    assert compute_module_digest("settings", module) == hashlib.sha256(b"settings" + weights).hexdigest()
    (tmp_path / "model.py").write_bytes(b"pass")
    description = f"{hashlib.sha256(b'pass').hexdigest()}build".encode()
    source = f"{tmp_path}/model.py:build"
    assert compute_model_fingerprint(source, None) == hashlib.sha256(description).hexdigest()
    expected = hashlib.sha256(description + repr(module).encode() + weights).hexdigest()
    assert compute_model_fingerprint(source, module) == expected


@pytest.fixture
def segmenter():
    torch.manual_seed(0)
    return load_cpu_model(
        nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 1)), "segmentation"
    )


def test_ensemble_averages_probabilities():
    first, second = torch.tensor([[0.9, 0.1]]), torch.tensor([[0.3, 0.7]])
    torch.testing.assert_close(ensemble_logits(first.log() + 5, second.log()).softmax(1), torch.tensor([[0.6, 0.4]]))


def test_tent_lowers_the_entropy_and_does_not_modify_the_model(segmenter, clean_image, monkeypatch):
    image = stack_images(clean_image)
    before, adapted = segmenter(image), run_tent(segmenter, image)
    monkeypatch.setattr("fdd.evaluation.adaptation.TENT_STEPS", 0)
    entropies = [-(logits.softmax(1) * logits.log_softmax(1)).sum() for logits in (adapted, run_tent(segmenter, image))]
    assert entropies[0] < entropies[1]
    assert torch.equal(segmenter(image), before)


def test_diffusion_tta_favors_the_class_with_the_lowest_denoising_error(segmenter, monkeypatch):
    # A prior whose prediction has an error for every class except the last.
    prior = SmallPrior(SmallPriorConfig((8, 8), classes=3))
    prior.labels.weight.data = torch.tensor([[1.0], [1.0], [0.0]]).expand(3, 12)
    monkeypatch.setattr(prior, "forward", lambda noisy_image, timestep, condition: 9 * condition[:, :3])
    image = torch.rand(1, 3, 32, 32)
    before = segmenter(image)
    assert run_diffusion_tta(segmenter, prior, image, 0).softmax(1)[:, 2].mean() > before.softmax(1)[:, 2].mean()
    assert torch.equal(segmenter(image), before)


def test_pgd_raises_the_loss_within_its_radius(segmenter, clean_image):
    image, label = stack_images(clean_image), torch.zeros(1, 150, 225, dtype=torch.long)
    attacked = run_pgd_attack(segmenter, image, label, 5, 0)
    assert (attacked - image).abs().max() == pytest.approx(8 / 255, abs=1e-6)
    assert segmenter(attacked).log_softmax(1)[:, 0].mean() < segmenter(image).log_softmax(1)[:, 0].mean()
