"""The implementation of `fdd corrupt`."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

from fdd.errors import FddError, MediaError
from fdd.evaluation.corruptions import Condition, corrupt_image, import_corruption_library
from fdd.jobs.file_result import FileResult, FileStatus
from fdd.jobs.journal import Journal
from fdd.jobs.manifest import FileJob, WriteOptions, build_manifest
from fdd.media.directories import is_image
from fdd.media.image import DecodedImage, apply_bit_depth
from fdd.media.inventory import BIT_DEPTH_FEATURE
from fdd.media.maps import is_map
from fdd.media.reading import decode_image, require_bounded_range
from fdd.media.writing import rewrite_image, validate_lossless_format
from fdd.runtime.atomic import remove_partial_files
from fdd.runtime.digests import compute_content_digest, compute_digest
from fdd.runtime.memory import convert_memory_errors

JobGroup = dict[Condition, FileJob]
"""The jobs of one input file: one for each condition."""

# Starting a worker process takes seconds, which only a long run amortizes.
MIN_JOBS_PER_WORKER = 100


def build_job_groups(input_path: Path, output_directory: Path, conditions: Sequence[Condition]) -> list[JobGroup]:
    """Return a group for each image or video at `input_path`, with outputs in `output_directory/NAME/SEVERITY/`."""
    if is_image(output_directory) and not output_directory.is_dir():
        raise MediaError(f"{output_directory} is a file name; --output must be a directory")
    subdirectories = [f"{name}/{severity}" for name, severity in conditions]
    jobs = build_manifest([input_path], output_directory, "png", subdirectories).jobs
    chunks = (jobs[start : start + len(conditions)] for start in range(0, len(jobs), len(conditions)))
    return [dict(zip(conditions, chunk, strict=True)) for chunk in chunks if not _is_data(chunk[0])]


def corrupt_files(
    groups: Sequence[JobGroup], output_directory: Path, options: WriteOptions, *, seed: int, worker_count: int | None
) -> Iterator[FileResult]:
    """Write the corrupted copies and yield one result for each group. Label and depth maps keep their values."""
    import_corruption_library()
    if not worker_count:
        job_count = sum(map(len, groups))
        worker_count = max(1, min(os.cpu_count() or 1, len(groups), job_count // MIN_JOBS_PER_WORKER))
    start_time = time.time()
    _open_journal.cache_clear()
    process_group = partial(_process_group, output_directory=output_directory, seed=seed, options=options)
    if worker_count == 1:
        yield from map(process_group, groups)
    else:
        yield from _map_in_processes(process_group, groups, worker_count)
    for directory in {job.output_path.parent for group in groups for job in group.values()}:
        remove_partial_files(directory, start_time)


def _is_data(job: FileJob) -> bool:
    try:
        return job.detect_file_type() == "data"
    except (FddError, OSError):
        return False  # the error is reported when the job is processed


def _map_in_processes(
    function: Callable[[JobGroup], FileResult], groups: Sequence[JobGroup], worker_count: int
) -> Iterator[FileResult]:
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(function, groups)
    except BrokenExecutor as error:
        raise MediaError(
            f"one of the {worker_count} worker processes was killed, possibly for lack of memory; "
            "repeat the command with fewer --workers to resume"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _process_group(group: JobGroup, output_directory: Path, seed: int, options: WriteOptions) -> FileResult:
    try:
        with convert_memory_errors():
            return _write_copies(group, _open_journal(output_directory, seed, options), seed, options)
    except (FddError, OSError) as error:
        return FileResult.from_error(next(iter(group.values())).input_path, error)


def _write_copies(group: JobGroup, journal: Journal, seed: int, options: WriteOptions) -> FileResult:
    first_job = next(iter(group.values()))
    input_path = first_job.input_path
    if first_job.detect_file_type() == "video":
        raise MediaError("it is a video; `fdd corrupt` supports still images only")
    input_digest = compute_content_digest(input_path)
    pending_jobs = {condition: job for condition, job in group.items() if not journal.is_up_to_date(job, input_digest)}
    if not pending_jobs:
        return FileResult(input_path, FileStatus.UP_TO_DATE)
    input_content = input_path.read_bytes()
    image, *extra_frames = decode_image(input_content)
    if extra_frames:
        raise MediaError(f"it has {1 + len(extra_frames)} frames; `fdd corrupt` supports still images only")
    if not options.force and is_map(image, first_job.qualified_name, first_job.siblings):
        result = FileResult(input_path, FileStatus.COPIED, is_map=True)
    else:
        result = FileResult(input_path, FileStatus.CORRUPTED)
        (image,), result.assumed_bit_depth = apply_bit_depth([image], options.bit_depth)
    for condition, job in pending_jobs.items():
        if result.is_map and image.info["format"] == "PNG":
            journal.copy_input(job, input_digest)
            continue
        if result.is_map:
            validate_lossless_format([image], "PNG")
            content, omitted = rewrite_image(input_content, [image], "PNG", options.allow_loss)
        else:
            corrupted = _corrupt_decoded_image(require_bounded_range(image), condition, seed)
            content, omitted = rewrite_image(input_content, [corrupted], "PNG", options.allow_loss, [BIT_DEPTH_FEATURE])
        result.omitted_features = tuple(sorted(omitted - {BIT_DEPTH_FEATURE}))
        with journal.write_output(job, input_digest) as temporary_path:
            temporary_path.write_bytes(content)
    return result


def _corrupt_decoded_image(image: DecodedImage, condition: Condition, seed: int) -> DecodedImage:
    """Corrupt `image` in 8-bit RGB, on which the corruptions are defined, and keep its alpha channel."""
    pixels = np.dstack([corrupt_image(image.to_rgb8(), condition, seed), image.to_uint8().alpha])
    info = image.info.copy()
    if image.color_channel_count != 3:  # the ICC profile of a grayscale image does not describe the RGB output
        info.pop("icc_profile", None)
    return DecodedImage(pixels, info)


@cache
def _open_journal(output_directory: Path, seed: int, options: WriteOptions) -> Journal:
    """Return this process's journal. Version 1 journals have the same settings digest."""
    flags = ["force"] if options.force else []
    settings_digest = compute_digest("corrupt", seed, *flags, *options.list_overrides())
    return Journal(output_directory, settings_digest, options.overwrite, version_1_settings={settings_digest: True})
