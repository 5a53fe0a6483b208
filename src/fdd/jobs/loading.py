"""The first stage of the pipeline: hashing, classifying and decoding an input file."""

import hashlib

from fdd.errors import MediaError
from fdd.jobs.file_result import FileResult, FileStatus
from fdd.jobs.file_state import FileState
from fdd.jobs.journal import Journal
from fdd.jobs.manifest import FileJob, WriteOptions
from fdd.media.image import apply_bit_depth
from fdd.media.maps import is_map
from fdd.media.reading import decode_image, require_bounded_range
from fdd.media.video import is_map_video, validate_container
from fdd.runtime.digests import compute_content_digest


def load_file(job: FileJob, journal: Journal, options: WriteOptions) -> FileState:
    """Return the initial state of `job`. An image is decoded, unless its output is up to date."""
    state = FileState(job, FileResult(job.input_path, FileStatus.UNCHANGED))
    with state.record_failure():
        file_type = job.detect_file_type()
        if file_type == "image":
            state.content = job.input_path.read_bytes()
            state.input_digest = hashlib.sha256(state.content).hexdigest()
        else:
            state.input_digest = compute_content_digest(job.input_path)
        if journal.is_up_to_date(job, state.input_digest):
            state.result.status = FileStatus.UP_TO_DATE
        elif file_type == "data":
            state.result.status = FileStatus.COPIED
        elif file_type == "video":
            _probe_video(state, options)
        else:
            _decode_frames(state, options)
    return state


def _decode_frames(state: FileState, options: WriteOptions) -> None:
    state.frames = decode_image(state.content)
    restorable_frames = []
    for index, frame in enumerate(state.frames):
        if options.force or not is_map(frame, state.job.qualified_name, state.job.siblings):
            state.frames[index] = require_bounded_range(frame)
            restorable_frames.append(state.frames[index])
            state.restorable_indices.append(index)
    restorable_frames, state.result.assumed_bit_depth = apply_bit_depth(restorable_frames, options.bit_depth)
    for index, frame in zip(state.restorable_indices, restorable_frames, strict=True):
        state.frames[index] = frame
    if not state.restorable_indices:
        _mark_as_map(state.result)


def _probe_video(state: FileState, options: WriteOptions) -> None:
    job = state.job
    if not options.allow_loss:
        validate_container(job.input_path)
    if options.force or not is_map_video(job.input_path, job.qualified_name, options.allow_loss):
        state.is_restorable_video = True
    elif job.has_same_container():
        _mark_as_map(state.result)
    else:
        raise MediaError("the video contains label or depth maps, which re-encoding would change; keep its container")


def _mark_as_map(result: FileResult) -> None:
    result.status = FileStatus.COPIED
    result.is_map = True
