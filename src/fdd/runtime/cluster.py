"""Distribution of a loop over a Ray cluster, with one copy of the models in each worker or on each GPU."""

import math
import os
import secrets
import site
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from fdd.errors import SettingError, import_optional

T = TypeVar("T")
R = TypeVar("R")

MAX_ITEMS_PER_BLOCK = 16
WORKER_GPU_NAMES = ("cuda", "cuda:0")
HOME_VARIABLES = ("HOME", "USERPROFILE")  # Windows reads only the second


def select_driver_device(device: str, address: str | None) -> str:
    """Return the device for this process. With a cluster `address`, only the workers need a GPU."""
    if address is None:
        return device
    _validate_worker_device(device)
    return "cpu" if device in ("auto", *WORKER_GPU_NAMES) else device


def _validate_worker_device(device: str) -> None:
    if device.startswith("cuda") and device not in WORKER_GPU_NAMES:
        raise SettingError(
            f"device='{device}' does not exist in a Ray worker, which is assigned one GPU; pass --device cuda, and "
            "select GPUs by setting CUDA_VISIBLE_DEVICES where Ray starts"
        )


def map_on_cluster(
    make_worker: Callable[[], Callable[[Iterable[T]], Iterable[R]]], items: Sequence[T], address: str, device: str
) -> Iterator[R]:
    """Yield the results of `make_worker()(items)`, in any order. A block whose worker crashes is retried.

    Every node must have the same files at the same paths, including the working directory.
    """
    _validate_worker_device(device)
    with _connect_to_cluster(address) as ray:
        ray_data = import_optional("ray.data", "ray")
        resources = ray.cluster_resources()
        gpu_count = 0 if device == "cpu" else int(resources.get("GPU", 0))
        if address == "local" and device in WORKER_GPU_NAMES and not gpu_count:
            raise SettingError(f"device='{device}' requires a GPU, and the local Ray cluster has none")
        worker_count = max(1, min(len(items), gpu_count or int(resources.get("CPU", 0))))
        block_size = min(MAX_ITEMS_PER_BLOCK, math.ceil(len(items) / worker_count))
        blocks = [
            {"items": ray.cloudpickle.dumps(items[start : start + block_size])}
            for start in range(0, len(items), block_size)
        ]
        context = ray_data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        # Start at the current cluster size, and request actors while blocks are queued, so an autoscaler adds nodes.
        context.autoscaling_config.actor_pool_util_upscaling_threshold = 1.0  # default: two blocks per worker
        pool = ray_data.ActorPoolStrategy(
            min_size=1,
            initial_size=min(worker_count, len(blocks)),
            max_size=len(blocks),
            max_tasks_in_flight_per_actor=1,
        )
        results = ray_data.from_items(blocks, override_num_blocks=len(blocks)).map(
            _Actor,
            fn_constructor_args=(make_worker, Path.cwd()),
            compute=pool,
            num_cpus=1,
            num_gpus=1 if gpu_count or device.startswith("cuda") else 0,
        )
        for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
            for serialized in batch["results"]:
                yield from ray.cloudpickle.loads(serialized)


class _Actor:
    def __init__(self, make_worker: Callable[[], Any], working_directory: Path) -> None:
        os.chdir(working_directory)
        self.worker = make_worker()

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        pickle = import_optional("ray.cloudpickle", "ray")
        return {"results": pickle.dumps(list(self.worker(pickle.loads(row["items"]))))}


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[Any]:
    # Ray reads these on import. A local cluster listens only on loopback, and requires a random token.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    ray = import_optional("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    with TemporaryDirectory() as home:
        try:
            with _override_home_directory(home) if address == "local" else nullcontext() as user_variables:
                environment = {"env_vars": user_variables} if user_variables else None
                ray.init(
                    address,
                    logging_level="error",
                    log_to_driver=False,
                    include_dashboard=False,
                    runtime_env=environment,
                )
        except (ConnectionError, ValueError) as error:
            raise SettingError(f"cannot connect to a Ray cluster at address='{address}': {error}") from error
        try:
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def _override_home_directory(home: str) -> Iterator[dict[str, str]]:
    """Set the home directory of processes started in the block to `home`. Yield the variables that undo it.

    Even with usage reporting disabled, a head node queries the cloud providers' metadata addresses, unless its home
    directory has a cluster configuration.
    """
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    user_variables = dict.fromkeys(HOME_VARIABLES, str(Path.home())) | {"PYTHONUSERBASE": site.getuserbase()}
    previous_variables = {name: os.environ[name] for name in user_variables if name in os.environ}
    os.environ.update(user_variables | dict.fromkeys(HOME_VARIABLES, home))
    try:
        yield user_variables
    finally:
        for name in user_variables:
            del os.environ[name]
        os.environ.update(previous_variables)
