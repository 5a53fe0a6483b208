import os
import sys
from pathlib import Path

# huggingface_hub reads this on import, and its HTTP client overflows on a very large value.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "10"

import numpy as np
import pytest
import torch
from fake_backend import FakeBackend
from hypothesis import HealthCheck, settings
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import data

from fdd import Restorer
from fdd.cli.main import main
from fdd.ops.layout import convert_uint8_to_batch
from fdd.runtime.devices import select_device

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", help="Where to run the tests that take a device: a GPU, if any.")
    parser.addoption("--no-skips", action="store_true", help="Fail the tests that would be skipped.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device(request):
    return select_device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference vectors, judges and sample data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def hub():
    """A function that downloads a model and returns its name. It skips the test if the download fails."""

    def download_model(name):
        from huggingface_hub import snapshot_download

        try:
            snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
        except OSError:
            pytest.skip(f"needs {name} from the Hugging Face Hub")
        return name

    return download_model


@pytest.fixture(scope="session")
def restorer(device):
    return Restorer(device=device)


@pytest.fixture(scope="session")
def clean_image():
    """A clean uint8 (150, 225, 3) image."""
    return np.asarray(Image.fromarray(data.coffee()).resize((225, 150), Image.Resampling.LANCZOS))


@pytest.fixture(scope="session")
def noisy_image(clean_image):
    return add_noise(clean_image)


@pytest.fixture
def fake_backend(monkeypatch):
    """Make each `Restorer` that this process builds use `FakeBackend` in place of the pretrained default."""
    monkeypatch.setattr("fdd.restorer.load_backend", FakeBackend)


@pytest.fixture
def run_fdd(capsys, monkeypatch):
    """A function that runs the command line in this process, and returns its exit status and output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fdd", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured, code = capsys.readouterr(), exit_info.value.code
        return (
            (1, captured.out + captured.err + code)
            if isinstance(code, str)
            else (code or 0, captured.out + captured.err)
        )

    return run


def add_noise(pixels, std=0.15, seed=0):
    white_level = np.iinfo(pixels.dtype).max
    noise = np.random.default_rng(seed).standard_normal(pixels.shape, np.float32) * (std * white_level)
    return np.clip(np.rint(pixels + noise), 0, white_level).astype(pixels.dtype)


def make_camera_pair(pixels):
    """Return an upscaled crop of `pixels`, without and with faint luma noise and low-frequency chroma noise."""
    height, width = pixels.shape[:2]
    clean = np.asarray(Image.fromarray(pixels).resize((width, height), box=(0, 0, width / 3, height / 3)))
    white_noise = np.random.default_rng(0).standard_normal((2, height, width, 3))
    luma_noise, chroma_noise = (
        gaussian_filter(white_noise[0, ..., :1], (0.6, 0.6, 0)),
        gaussian_filter(white_noise[1], (3, 3, 0)),
    )
    return clean, np.clip(np.rint(clean + 10 * luma_noise + 35 * chroma_noise), 0, 255).astype(np.uint8)


def stack_images(*images):
    return convert_uint8_to_batch(np.stack(images))


def compute_psnr(first, second):
    error = (np.asarray(first, np.float64) - np.asarray(second, np.float64)) / np.iinfo(np.asarray(second).dtype).max
    return -10 * np.log10(np.mean(error**2) + 1e-12)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def load_image(path):
    with Image.open(path) as image:
        return np.asarray(image)


def list_visible_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*") if path.is_file())


def make_command(*arguments):
    return [sys.executable, "-m", "fdd", *map(str, arguments)]


SINGLE_THREAD_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
