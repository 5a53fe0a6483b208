"""The pipeline that restores files: threads load and save them while the network runs on batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fdd.jobs.file_result import FileResult, FileStatus
from fdd.jobs.file_state import FileState
from fdd.jobs.findings import format_skip_reason, is_rejected_by_planner
from fdd.jobs.images import PIXELS_PER_BATCH, restore_image_files
from fdd.jobs.journal import Journal
from fdd.jobs.loading import load_file
from fdd.jobs.manifest import FileJob, WriteOptions
from fdd.jobs.saving import save_file
from fdd.jobs.videos import restore_video_file
from fdd.restorer import Restorer
from fdd.runtime.prefetch import batch_by_size, prefetch_map

MIN_PIXELS_PER_FILE = 2**13  # limits the number of files in a batch if they are tiny or have no decoded frames


@dataclass(frozen=True)
class FileRestorer:
    """Maps jobs to results, in order. A file that fails yields a result with the cause, and the others continue."""

    restorer: Restorer
    journal: Journal
    options: WriteOptions
    verbose: bool = False  # run the analyses that only the per-file report needs
    temporal: bool = False  # enable temporal fusion in videos

    def __call__(self, jobs: Iterable[FileJob]) -> Iterator[FileResult]:
        loaded = prefetch_map(partial(load_file, journal=self.journal, options=self.options), jobs)
        batches = batch_by_size(loaded, _count_file_pixels, PIXELS_PER_BATCH)
        restored = (state for batch in batches for state in self._restore_files(batch))
        return prefetch_map(partial(save_file, journal=self.journal, options=self.options), restored)

    def _restore_files(self, states: Sequence[FileState]) -> Iterator[FileState]:
        restore_image_files(states, self.restorer, self.verbose)
        for state in states:
            if state.is_restorable_video:
                with state.record_failure():
                    restore_video_file(
                        state, self.restorer, self.journal, self.options, verbose=self.verbose, temporal=self.temporal
                    )
            result = state.result
            if result.status is FileStatus.UNCHANGED:
                result.detail = format_skip_reason(self.restorer, result.degradation_score, state.conditions)
                result.is_unrestorable = is_rejected_by_planner(self.restorer, result.degradation_score)
            yield state


def _count_file_pixels(state: FileState) -> int:
    return max(MIN_PIXELS_PER_FILE, sum(frame.pixels.shape[0] * frame.pixels.shape[1] for frame in state.frames))
