"""Restoring one video file, which is decoded, restored and encoded as a stream."""

from contextlib import suppress
from functools import partial

from fdd.jobs.file_result import FileStatus
from fdd.jobs.file_state import FileState
from fdd.jobs.findings import VideoAnalyzer, has_gate
from fdd.jobs.journal import Journal
from fdd.jobs.manifest import WriteOptions
from fdd.media.video import UnchangedError, resolve_video_bit_depth, rewrite_video, select_container
from fdd.restorer import Restorer


def restore_video_file(
    state: FileState, restorer: Restorer, journal: Journal, options: WriteOptions, *, verbose: bool, temporal: bool
) -> None:
    """Write the restored video and update `state`. If no frame and no container changes, nothing is written."""
    job, result = state.job, state.result
    container = select_container(job.output_path)
    bit_depth = resolve_video_bit_depth(job.input_path, options.bit_depth, options.allow_loss)
    result.assumed_bit_depth = None if options.bit_depth else bit_depth
    stream = restorer.open_stream(temporal=temporal)
    analyzer = VideoAnalyzer(stream) if verbose or has_gate(restorer) else None
    transform = analyzer.restore_frames if analyzer else partial(map, stream.restore_frames)
    with suppress(UnchangedError), journal.write_output(job, state.input_digest) as temporary_path:
        omitted_features = rewrite_video(
            job.input_path,
            temporary_path,
            container,
            transform,
            options.allow_loss,
            if_changed=job.has_same_container(),
            bit_depth=bit_depth,
            frame_callback=analyzer.advance_clock if analyzer else None,
        )
        result.status = FileStatus.RESTORED
        result.detail = "video"
        result.omitted_features = tuple(sorted(omitted_features))
    if analyzer:
        result.degradation_score = analyzer.max_degradation_score
        result.spans = analyzer.collect_spans()
        state.conditions = [span.condition for span in result.spans]
