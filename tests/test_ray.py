"""Running commands on Ray: on a local cluster, and against a mock of its API."""

import csv
import ntpath
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from conftest import add_noise, list_visible_files, load_image, make_command, save_image

from fdd.runtime import cluster

# Kills the first worker that receives 3.png.
CRASH_ONCE_SCRIPT = """
import os, pathlib, signal
from fdd.cli.main import main
from fdd.jobs import restore
def crash_once(worker):
    def process_jobs(jobs):
        if any(job.input_path.name == "3.png" for job in jobs) and not pathlib.Path("killed").exists():
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return worker(jobs)
    return process_jobs
map_on_cluster = restore.map_on_cluster
restore.map_on_cluster = lambda make_worker, *arguments: map_on_cluster(lambda: crash_once(make_worker()), *arguments)
main()
"""


@pytest.mark.slow
def test_ray_restore_matches_local_run_after_worker_crash(run_fdd, tmp_path, clean_image):
    for seed in range(6):
        save_image(tmp_path / f"in/{seed}.png", add_noise(clean_image[:64, :64], seed=seed))
    arguments = ("restore", "in", "-o", "ray", "--family", "noise", "--ray", "local")
    command = [sys.executable, "-c", CRASH_ONCE_SCRIPT, *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, (tmp_path / "killed").exists()) == (0, True), process.stderr
    assert "6 restored" in process.stdout
    run_fdd("restore", tmp_path / "in", "-o", tmp_path / "local", "--family", "noise")
    assert list_visible_files(tmp_path / "ray") == list_visible_files(tmp_path / "in")
    for name in list_visible_files(tmp_path / "in"):
        difference = load_image(tmp_path / "ray" / name).astype(int) - load_image(tmp_path / "local" / name)
        assert np.abs(difference).max() <= 1


@pytest.fixture
def fake_ray(monkeypatch):
    """A mock of `ray` and `ray.data`, in an environment with no HOME."""
    ray = MagicMock(**{"is_initialized.return_value": False})
    monkeypatch.setattr(cluster, "import_optional", lambda *_: ray)
    monkeypatch.setattr(os, "environ", {"USERPROFILE": "real"})
    return ray


@pytest.mark.parametrize(("resources", "expected_initial_size"), [({"CPU": 4.0}, 4), ({}, 1)])
def test_actor_pool_starts_at_cluster_size_and_can_scale_up(fake_ray, resources, expected_initial_size):
    fake_ray.cluster_resources.return_value = resources
    list(cluster.map_on_cluster(list, range(1600), "auto", "cpu"))
    pool = fake_ray.ActorPoolStrategy.call_args.kwargs
    assert (pool["initial_size"], pool["max_size"]) == (expected_initial_size, 100)
    upscaling_threshold = fake_ray.DataContext.get_current().autoscaling_config.actor_pool_util_upscaling_threshold
    assert upscaling_threshold <= pool["max_tasks_in_flight_per_actor"]


def test_local_cluster_disables_external_access_and_restores_home_variables(fake_ray):
    def check_environment(*_, **__):
        for home in (os.path.expanduser("~"), ntpath.expanduser("~")):  # noqa: PTH111
            assert Path(home, "ray_bootstrap_config.yaml").exists()
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"

    fake_ray.init.side_effect = check_environment
    fake_ray.cluster_resources.return_value = {"CPU": 1.0}
    list(cluster.map_on_cluster(list, [0], "local", "cpu"))
    fake_ray.init.assert_called_once()
    assert (os.environ.get("HOME"), os.environ["USERPROFILE"]) == (None, "real")


@pytest.mark.parametrize(
    ("device", "gpu_count", "expected_error"),
    [("cuda", 2, None), ("cuda:1", 2, "CUDA_VISIBLE_DEVICES"), ("cuda", 0, "the local Ray cluster has none")],
)
def test_only_ray_workers_require_a_gpu(run_fdd, fake_ray, tmp_path, clean_image, device, gpu_count, expected_error):
    fake_ray.cluster_resources.return_value = {"CPU": 4.0, "GPU": gpu_count}
    arguments = ("-o", tmp_path / "out", "--method", "none", "--ray", "local", "--device", device)
    status, output = run_fdd("restore", save_image(tmp_path / "0.png", clean_image), *arguments)
    if expected_error:
        assert (status, fake_ray.from_items.called) == (1, False)
        assert expected_error in output
    else:
        actor_options = fake_ray.from_items.return_value.map.call_args.kwargs
        make_worker, _ = actor_options["fn_constructor_args"]
        assert (status, actor_options["num_gpus"], make_worker.args[1].device) == (0, 1, "cuda")


@pytest.mark.slow
def test_ray_evaluation_matches_local_run(tmp_path, clean_image):
    for index in range(3):
        save_image(tmp_path / f"images/{index}.png", clean_image[:64, 64 * index :][:, :64])
    (tmp_path / "model.py").write_text("def identity():\n    return lambda images: images")
    arguments = (
        "evaluate",
        "images",
        "--task",
        "segmentation",
        "--model",
        "model.py:identity",
        "--corruption",
        "noise",
    )
    metrics_by_run = []
    for options in (("-o", "ray", "--ray", "local"), ("-o", "local")):
        subprocess.run(make_command(*arguments, *options), cwd=tmp_path, check=True)
        with (tmp_path / options[1] / "results.csv").open() as file:
            metrics_by_run.append([float(row["value"]) for row in csv.DictReader(file) if row["metric"] != "seconds"])
    assert metrics_by_run[0] == pytest.approx(metrics_by_run[1], abs=1e-3)
