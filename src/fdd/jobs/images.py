"""Restoring the decoded frames of several image files, in batches of equal size."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from fdd.errors import FddError
from fdd.jobs.file_result import FileResult, FileStatus
from fdd.jobs.file_state import FileState
from fdd.jobs.findings import is_rejected_by_planner
from fdd.media import hdr
from fdd.media.conversion import convert_to_batch, replace_colors
from fdd.media.image import DecodedImage
from fdd.restorer import Restorer
from fdd.runtime.memory import convert_memory_errors
from fdd.runtime.prefetch import batch_by_size

PIXELS_PER_BATCH = 2**20

FrameReference = tuple[FileState, int]  # a file, and an index into its `frames`


def restore_image_files(states: Sequence[FileState], restorer: Restorer, verbose: bool) -> None:
    """Restore the frames of `states` in place. An error fails every file that has a frame in the same batch.

    With `verbose`, also record the conditions of the frames that are degraded and were not restored.
    """
    for batch in _batch_frames(states):
        try:
            with convert_memory_errors():
                _restore_batch(batch, restorer, verbose)
        except FddError as error:
            for state, _ in batch:
                state.result = FileResult.from_error(state.job.input_path, error)


def _batch_frames(states: Sequence[FileState]) -> Iterator[list[FrameReference]]:
    references_by_size: dict[tuple[int, ...], list[FrameReference]] = defaultdict(list)
    for state in states:
        for index in state.restorable_indices:
            references_by_size[state.frames[index].pixels.shape[:2]].append((state, index))
    for references in references_by_size.values():
        yield from batch_by_size(references, _count_frame_pixels, PIXELS_PER_BATCH)


def _count_frame_pixels(reference: FrameReference) -> int:
    state, index = reference
    height, width = state.frames[index].pixels.shape[:2]
    return height * width


def _restore_batch(batch: Sequence[FrameReference], restorer: Restorer, verbose: bool) -> None:
    images = [convert_to_batch(state.frames[index], restorer.device) for state, index in batch]
    restoration = restorer.restore(images.pop() if len(images) == 1 else torch.cat(images))
    scores = None if restoration.damage is None else restoration.damage.tolist()
    for row, ((state, index), is_restored) in enumerate(zip(batch, restoration.repaired.tolist(), strict=True)):
        result = state.result
        result.degradation_score = None if scores is None else max(result.degradation_score or 0, scores[row])
        if is_restored and result.status is not FileStatus.FAILED:
            state.frames[index] = _replace_frame_colors(state.frames[index], restoration.images[row])
            result.status = FileStatus.RESTORED
            result.plan = tuple((family, strength) for family, strength in restoration.plans[row])
            result.detail = restoration.families[row] if restoration.families and not result.plan else ""
        elif verbose and scores and is_rejected_by_planner(restorer, scores[row]):
            state.conditions += restorer.analyze(restoration.images[row]).conditions[0]


def _replace_frame_colors(frame: DecodedImage, image: torch.Tensor) -> DecodedImage:
    """Return `frame` with the colors of the (3, H, W) `image`. An HDR frame keeps its original tone."""
    restored = replace_colors(frame, image)
    is_hdr = frame.info.get("cicp", ())[1:] in {(transfer,) for transfer in hdr.HDR_TRANSFERS}
    if not is_hdr:
        return restored
    colors = hdr.match_tone(frame.get_visible_colors(), restored.get_visible_colors(), frame.white_level)
    return frame.with_colors(colors)
