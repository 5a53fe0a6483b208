"""The state of one file between the stages of the pipeline."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fdd.errors import FddError
from fdd.jobs.file_result import FileResult
from fdd.jobs.manifest import FileJob
from fdd.media.image import DecodedImage
from fdd.runtime.memory import convert_memory_errors


@dataclass
class FileState:
    """A job, its result so far, and the data that was loaded for it. Only an image has `content` and `frames`."""

    job: FileJob
    result: FileResult
    input_digest: str = ""
    content: bytes = b""
    frames: list[DecodedImage] = field(default_factory=list)
    restorable_indices: list[int] = field(default_factory=list)  # of the frames that are not label or depth maps
    is_restorable_video: bool = False
    conditions: list[str] = field(default_factory=list)  # of the frames that are degraded and were not restored

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Record an expected error in the block as `result`, and drop the data so that later stages skip the file."""
        try:
            with convert_memory_errors():
                yield
        except (FddError, OSError) as error:
            self.result = FileResult.from_error(self.job.input_path, error)
            self.content = b""
            self.frames = []
            self.restorable_indices = []
            self.is_restorable_video = False
