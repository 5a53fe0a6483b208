"""Print the time and peak memory of `fdd restore` for several image sizes and file counts. Requires Linux."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from reporting import make_parser, print_header, print_row
from skimage import data

# (width, height, file count)
CASES = [(1930, 1300, 1), (6100, 4100, 1), (6100, 4100, 4), (480, 360, 100), (480, 360, 1000)]
# A child's peak memory includes its parent's memory at the fork, so a small process starts the command.
LAUNCHER_SOURCE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_restore(width: int, height: int, file_count: int) -> None:
    """Print one row, for `file_count` noisy PNG files of that size."""
    clean = np.pad(data.coffee(), ((0, height), (0, width), (0, 0)), "reflect")[:height, :width]
    noisy = clean + np.random.default_rng(0).integers(-60, 61, clean.shape, np.int16)
    with tempfile.TemporaryDirectory() as directory:
        input_directory, output_directory = Path(directory, "in"), Path(directory, "out")
        input_directory.mkdir()
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(input_directory / "0.png", compress_level=1)
        for index in range(1, file_count):
            (input_directory / f"{index}.png").hardlink_to(input_directory / "0.png")
        command = [sys.executable, "-m", "fdd", "restore", input_directory, "-o", output_directory, "--device", "cpu"]
        output = subprocess.check_output([sys.executable, "-c", LAUNCHER_SOURCE, *command], text=True)
    seconds = re.search(r"([\d.]+) s\b", output)[1]  # from the command's summary, which excludes start-up
    peak_kibibytes = int(output.splitlines()[-1])
    print_row(f"{width}x{height}", file_count, seconds, f"{peak_kibibytes / 2**20:.2f}")


def main() -> None:
    make_parser(__doc__).parse_args()
    print_header("Size", "Files", "Seconds, after start-up", "Peak memory, GiB")
    for width, height, file_count in CASES:
        measure_restore(width, height, file_count)


if __name__ == "__main__":
    main()
