"""Memory use on large images, and the installed package."""

import os
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from conftest import ROOT, SINGLE_THREAD_ENVIRONMENT, add_noise, compute_psnr, load_image, make_command, save_image

from fdd import Restorer


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
def test_25_megapixel_image_fits_in_memory_and_matches_the_psnr_of_a_crop(tmp_path, clean_image):
    clean = np.pad(clean_image, ((0, 4100 - 150), (0, 6100 - 225), (0, 0)), "reflect")
    noisy_image = add_noise(clean)
    source = save_image(tmp_path / "in.bmp", noisy_image)
    # A child's peak memory includes its parent's at the fork, so a small intermediate process starts it.
    script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
    arguments = make_command("restore", source, "-o", tmp_path / "out.bmp", "--device", "cpu")
    assert int(subprocess.check_output([sys.executable, "-c", script, *arguments]).split()[-1]) < 2.5 * 2**20
    window = np.s_[600:1000, 1400:1800]
    crop_psnr = compute_psnr(Restorer()(noisy_image[window]), clean[window])
    assert compute_psnr(load_image(tmp_path / "out.bmp")[window], clean[window]) > crop_psnr - 0.1


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_restores_offline_outside_the_checkout(tmp_path, clean_image, noisy_image, source):
    checkout = tmp_path / "copy"
    checkout.mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    shutil.copytree(ROOT / "src", checkout / "src")
    if source == "git":
        for git_arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"],
        ):
            subprocess.run(["git", *git_arguments], cwd=checkout, check=True, capture_output=True)
        package = f"git+{checkout.as_uri()}"
    else:
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", checkout], check=True, capture_output=True)
        (package,) = (checkout / "dist").glob("*.whl")
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, package], check=True, capture_output=True)
    # -S hides the editable checkout, and None in sys.modules makes the optional dependencies fail to import.
    (tmp_path / "run.py").write_text(
        "import runpy, sys\n"
        "sys.modules.update(dict.fromkeys('av ray timm diffusers accelerate transformers huggingface_hub'.split()))\n"
        "runpy.run_path('site/bin/fdd', run_name='__main__')"
    )
    environment = SINGLE_THREAD_ENVIRONMENT | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    }

    def run_installed(*arguments):
        return subprocess.run(
            [sys.executable, "-S", "run.py", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    save_image(tmp_path / "in.png", noisy_image)
    assert run_installed("restore", "in.png", "-o", "out.png").returncode == 0
    assert compute_psnr(load_image(tmp_path / "out.png"), clean_image) > 25
    if source == "wheel":
        result = run_installed("restore", "in.png", "-o", "other.png", "--method", "dda", "--prior", "a/b")
        (line,) = result.stderr.splitlines()
        assert "fdd-adapt[priors]" in line


def test_help_does_not_import_pytorch():
    script = "import sys, fdd.cli.main; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
