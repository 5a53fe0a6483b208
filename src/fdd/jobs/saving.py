"""The last stage of the pipeline: encoding an image, or copying a file that did not change."""

from fdd.jobs.file_result import FileResult, FileStatus
from fdd.jobs.file_state import FileState
from fdd.jobs.journal import Journal
from fdd.jobs.manifest import WriteOptions
from fdd.media.writing import get_format, rewrite_image, validate_lossless_format


def save_file(state: FileState, journal: Journal, options: WriteOptions) -> FileResult:
    """Write the output, unless the file failed, is up to date or is a restored video. Return the final result."""
    status = state.result.status
    with state.record_failure():
        if state.frames and status is not FileStatus.FAILED:
            _save_image(state, journal, options)
        elif status in (FileStatus.COPIED, FileStatus.UNCHANGED):
            journal.copy_input(state.job, state.input_digest)
    return state.result


def _save_image(state: FileState, journal: Journal, options: WriteOptions) -> None:
    job, result = state.job, state.result
    input_format = state.frames[0].info["format"]
    keeps_suffix = job.input_path.suffix == job.output_path.suffix
    output_format = input_format if keeps_suffix else get_format(job.output_path.suffix)
    if result.status is not FileStatus.RESTORED and output_format == input_format:
        journal.copy_input(job, state.input_digest)
        return
    if result.is_map:
        validate_lossless_format(state.frames, output_format)
    elif output_format != input_format and state.frames[0].white_level < 255:  # only Netpbm can store such a level
        state.frames = [frame.to_uint8() for frame in state.frames]
    content, omitted_features = rewrite_image(state.content, state.frames, output_format, options.allow_loss)
    result.omitted_features = tuple(sorted(omitted_features))
    with journal.write_output(job, state.input_digest) as temporary_path:
        temporary_path.write_bytes(content)
