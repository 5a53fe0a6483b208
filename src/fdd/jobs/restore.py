"""The implementation of `fdd restore`, locally or on a Ray cluster."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from fdd.fast.flow import import_opencv
from fdd.jobs.file_result import FileResult
from fdd.jobs.journal import VERSION_1_FILE, Journal
from fdd.jobs.manifest import FileManifest, WriteOptions
from fdd.jobs.pipeline import FileRestorer
from fdd.jobs.version1 import compute_version_1_fingerprints
from fdd.restorer import Settings
from fdd.runtime.atomic import remove_partial_files
from fdd.runtime.cluster import map_on_cluster, select_driver_device
from fdd.runtime.digests import compute_digest
from fdd.runtime.identity import validate_outputs_are_not_inputs


def restore_files(
    manifest: FileManifest,
    settings: Settings,
    options: WriteOptions,
    *,
    ray_address: str | None = None,
    verbose: bool = False,
) -> Iterator[FileResult]:
    """Process `manifest` and yield each file's result. Invalid settings raise before any file is written."""
    start_time = time.time()
    if weights_paths := [path for path in (settings.weights, settings.prior, settings.filters) if path]:
        validate_outputs_are_not_inputs((job.output_path for job in manifest.jobs), weights_paths)
    # With Ray, the local worker only validates the settings.
    driver_settings = replace(settings, device=select_driver_device(settings.device, ray_address))
    local_worker = _create_worker(manifest.output_directory, driver_settings, options, verbose)
    if ray_address is None:
        yield from local_worker(manifest.jobs)
    else:
        create_remote_worker = partial(_create_worker, manifest.output_directory, settings, options, verbose)
        yield from map_on_cluster(create_remote_worker, manifest.jobs, ray_address, settings.device)
    for directory in {job.output_path.parent for job in manifest.jobs}:
        remove_partial_files(directory, start_time)


def _create_worker(output_directory: Path, settings: Settings, options: WriteOptions, verbose: bool) -> FileRestorer:
    if settings.temporal:
        import_opencv()
    restorer = settings.restorer()
    journal = _open_journal(output_directory, settings, options)
    return FileRestorer(restorer, journal, options, verbose=verbose, temporal=settings.temporal)


def _open_journal(output_directory: Path, settings: Settings, options: WriteOptions) -> Journal:
    overrides = options.list_overrides()
    version_1_settings = {}
    if (output_directory / VERSION_1_FILE).exists():
        version_1_settings = compute_version_1_fingerprints(settings)
        if options.force or overrides or settings.temporal:  # version 1 did not hash these options
            version_1_settings = dict.fromkeys(version_1_settings, False)
    settings_digest = compute_digest(settings.fingerprint(), options.force, *overrides)
    return Journal(output_directory, settings_digest, options.overwrite, version_1_settings)
