"""Output paths, journals, failures and interruptions in `fdd restore` and `fdd corrupt`."""

import itertools
import pkgutil
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import add_noise, list_visible_files, load_image, save_image
from full_disk import simulate_full_disk

from fdd import Restorer
from fdd.evaluation.corruptions import Condition, corrupt_image, parse_conditions
from fdd.jobs import version1
from fdd.jobs.corrupt import build_job_groups
from fdd.jobs.manifest import WriteOptions, build_manifest
from fdd.jobs.restore import restore_files
from fdd.restorer import Settings

STORED_DIRECTORY = Path(__file__).parent / "stored"
NOISE = ("--family", "noise")
RESTORE_COMMAND = ("restore", *NOISE)
CORRUPT_COMMAND = ("corrupt", "--corruption", "contrast")

pytestmark = pytest.mark.usefixtures("fake_backend")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_image(noisy_image):
    return noisy_image[:40, :48]


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in list_visible_files(directory)}


def test_restore_preserves_directory_tree_and_continues_after_failures(run_fdd, tmp_path, clean_image, noisy_image):
    input_path = tmp_path / "in"
    for name in ("a/b/DEEP.PNG", "café 写真 [red].png"):
        save_image(input_path / name, noisy_image)
    save_image(input_path / "clean.png", clean_image)
    save_image(tmp_path / "elsewhere/linked.png", noisy_image)
    (input_path / "link").symlink_to(tmp_path / "elsewhere")
    (input_path / "a/cycle").symlink_to(input_path)
    (input_path / "dangling.png").symlink_to(tmp_path / "missing.png")
    (input_path / "truncated.png").write_bytes((input_path / "clean.png").read_bytes()[:2000])
    for name in ("._clean.png", "Thumbs.db", "boxes.json", "text.jpg"):
        (input_path / name).write_text("text")
    status, output = run_fdd("restore", input_path, "-o", tmp_path / "out")
    assert status == 1
    assert "3 restored, 1 unchanged, 3 failed, 1 copied as data" in output
    for line in (
        "truncated.png: the image cannot be decoded",
        "dangling.png: it is a broken link",
        "text.jpg: the file is corrupt or is not an image",
    ):
        assert line in output
    restored = ["a/b/DEEP.PNG", "café 写真 [red].png", "link/linked.png"]
    assert list_visible_files(tmp_path / "out") == sorted([*restored, "boxes.json", "clean.png"])
    assert len({(tmp_path / "out" / name).read_bytes() for name in restored}) == 1
    assert np.array_equal(load_image(tmp_path / "out/a/b/DEEP.PNG"), Restorer()(noisy_image))


def test_output_paths_cannot_equal_inputs_or_each_other(run_fdd, tmp_path, noisy_image):
    first = save_image(tmp_path / "a/x.png", noisy_image)
    second = save_image(tmp_path / "b/x.png", noisy_image[::-1])
    (tmp_path / "alias").symlink_to(tmp_path / "a")
    for arguments in [(first, "-o", first), (first.parent, "-o", first.parent), (first, "-o", tmp_path / "alias")]:
        assert "never overwritten" in run_fdd("restore", *arguments, "--overwrite")[1]
    assert run_fdd("restore", first, second, "-o", tmp_path / "out")[0] == 0
    assert list_visible_files(tmp_path / "out") == ["a/x.png", "b/x.png"]
    save_image(tmp_path / "a/x.jpg", noisy_image)
    _, output = run_fdd("restore", first.parent, "-o", tmp_path / "other", "--format", "png")
    assert "have the same output path" in output
    assert np.array_equal(load_image(first), noisy_image)


def test_nested_output_directory_is_excluded_from_inputs(run_fdd, tmp_path, noisy_image):
    save_image(tmp_path / "x.png", noisy_image)
    for _ in range(2):
        assert run_fdd("restore", tmp_path, "-o", tmp_path / "out")[0] == 0
    assert list_visible_files(tmp_path) == ["out/x.png", "x.png"]


def test_restore_skips_up_to_date_outputs(run_fdd, tmp_path, noisy_image):
    input_path = save_image(tmp_path / "in/x.png", noisy_image)
    output_path = tmp_path / "out/x.png"
    arguments = ("restore", input_path.parent, "-o", output_path.parent)
    assert "1 restored" in run_fdd(*arguments)[1]
    assert "1 up to date" in run_fdd(*arguments)[1]
    assert "1 unchanged" in run_fdd(*arguments, "--threshold", 1)[1]
    assert "1 restored" in run_fdd(*arguments)[1]
    output_path.write_bytes(b"unrelated content")
    assert "--overwrite" in run_fdd(*arguments)[1]
    assert output_path.read_bytes() == b"unrelated content"
    assert "1 restored" in run_fdd(*arguments, "--overwrite")[1]


@pytest.mark.parametrize("command", [("restore",), CORRUPT_COMMAND])
@pytest.mark.parametrize("create_link", [Path.hardlink_to, Path.symlink_to])
def test_link_to_input_is_not_overwritten(run_fdd, small_image, command, create_link):
    input_path = save_image(Path("in/0.png"), small_image)
    output_path = Path("out/0.png" if command == ("restore",) else "out/contrast/5/0.png")
    output_path.parent.mkdir(parents=True)
    create_link(output_path, input_path.absolute())
    assert f"{output_path} is an input" in run_fdd(*command, "in", "-o", "out", "--overwrite")[1]
    assert output_path.samefile(input_path)


@pytest.mark.parametrize("command", [RESTORE_COMMAND, CORRUPT_COMMAND])
@pytest.mark.parametrize("output_directory", ["in/night", "alias", "in/absent/../night"])
def test_input_in_nested_output_directory_is_not_overwritten(run_fdd, small_image, command, output_directory):
    nested_directory = "in/night" if command[0] == "restore" else "in/night/contrast/5"
    save_image(Path("in/0.png"), small_image)
    save_image(Path("in/1.png"), small_image)
    original = save_image(Path(nested_directory, "0.png"), small_image[::-1])
    Path("alias").symlink_to("in/night")
    for _ in range(2):  # the second time, 1.png is an earlier output, and may be replaced
        status, output = run_fdd(*command, "in", "-o", output_directory, "--overwrite")
        assert (status, output.count("0.png is an input")) == (1, 1)
        assert " 1 failed" in output
    assert np.array_equal(load_image(original), small_image[::-1])


def test_unrecorded_copy_of_input_is_not_overwritten(run_fdd, small_image):
    save_image(Path("in/0.png"), small_image)
    shutil.copytree("in", "backup")
    assert "was not written by fdd" in run_fdd("restore", "in", "-o", "backup")[1]
    assert read_files(Path("backup")) == read_files(Path("in"))


@pytest.mark.parametrize("command", [RESTORE_COMMAND, CORRUPT_COMMAND])
def test_journal_matches_inputs_by_content(run_fdd, small_image, command):
    save_image(Path("a/0.png"), small_image)
    save_image(Path("b/0.png"), small_image[::-1])
    run_fdd(*command, "a", "-o", "out")
    first_outputs = read_files(Path("out"))
    status, output = run_fdd(*command, "b", "-o", "out")
    assert (status, read_files(Path("out"))) == (1, first_outputs)
    assert "from another input; pass --overwrite" in output
    Path("a").rename("moved")
    assert "1 up to date" in run_fdd(*command, "moved", "-o", "out")[1]
    assert run_fdd(*command, "b", "-o", "out", "--overwrite")[0] == 0
    assert read_files(Path("out")) != first_outputs


@pytest.mark.parametrize(
    ("directory_name", "command", "options", "expected_summary"),
    [
        ("restored", ("restore",), NOISE, "1 restored"),
        ("corrupted", CORRUPT_COMMAND, (), "1 up to date"),
    ],
)
def test_version_1_journal_resumes_only_matching_inputs(
    run_fdd, small_image, monkeypatch, directory_name, command, options, expected_summary
):
    monkeypatch.setattr(version1, "_is_reproducible", lambda _: False)  # as if the pretrained weights had changed
    shutil.copytree(STORED_DIRECTORY / "journal-1", "old")
    stored_outputs = read_files(Path("old", directory_name))
    assert (
        "pass --overwrite"
        in run_fdd(*command, save_image(Path("other/0.png"), small_image), "-o", Path("old", directory_name))[1]
    )
    assert read_files(Path("old", directory_name)) == stored_outputs
    status, output = run_fdd(*command, "old/in", "-o", Path("old", directory_name), *options)
    assert status == 0
    assert expected_summary in output


@pytest.mark.parametrize(
    ("directory_name", "command", "expected_summary"),
    [
        ("restored", RESTORE_COMMAND, "1 restored"),
        ("untreated", ("restore", "--method", "none"), "1 up to date"),
        ("corrupted", CORRUPT_COMMAND, "1 up to date"),
    ],
)
def test_version_2_journal_resumes_only_matching_inputs(
    run_fdd, small_image, monkeypatch, directory_name, command, expected_summary
):
    monkeypatch.setattr("fdd.restorer.version", lambda _: "0.1.0")  # the settings' hash includes the release
    shutil.copytree(STORED_DIRECTORY / "journal-2", "old")
    output_directory = Path("old", directory_name)
    stored_outputs = read_files(output_directory)
    assert (
        "from another input"
        in run_fdd(*command, save_image(Path("other/0.png"), small_image), "-o", output_directory)[1]
    )
    assert read_files(output_directory) == stored_outputs
    status, summary = run_fdd(*command, "old/in", "-o", output_directory)
    assert status == 0
    assert expected_summary in summary


@pytest.mark.parametrize("command", [RESTORE_COMMAND, CORRUPT_COMMAND])
def test_new_content_at_an_input_path_requires_overwrite(run_fdd, small_image, command):
    save_image(Path("card/0.png"), small_image)
    run_fdd(*command, "card", "-o", "out")
    first_outputs = read_files(Path("out"))
    save_image(Path("card/0.png"), small_image[::-1])
    status, output = run_fdd(*command, "card", "-o", "out")
    assert (status, read_files(Path("out"))) == (1, first_outputs)
    assert "an earlier card/0.png, whose content was different; pass --overwrite" in output
    assert run_fdd(*command, "card", "-o", "out", "--overwrite")[0] == 0
    assert read_files(Path("out")) != first_outputs


def test_overwrite_never_replaces_a_directory(run_fdd, small_image):
    save_image(Path("in/0.png"), small_image)
    Path("out/0.png").mkdir(parents=True)
    assert "out/0.png exists and is a directory" in run_fdd("restore", "in", "-o", "out", "--overwrite")[1]


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
@pytest.mark.parametrize(
    ("command", "function_name"),
    [
        (RESTORE_COMMAND, "fdd.jobs.loading.decode_image"),
        (RESTORE_COMMAND, "fdd.jobs.images.convert_to_batch"),
        (RESTORE_COMMAND, "fdd.jobs.saving.rewrite_image"),
        (CORRUPT_COMMAND, "fdd.jobs.corrupt.corrupt_image"),
    ],
)
def test_out_of_memory_fails_only_one_file(run_fdd, small_image, monkeypatch, command, function_name, allocate):
    function = pkgutil.resolve_name(function_name)
    call_indices = itertools.count()

    def fail_first_call(*arguments):
        return allocate(2**56) if next(call_indices) == 0 else function(*arguments)

    monkeypatch.setattr(function_name, fail_first_call)
    save_image(Path("in/0.png"), small_image)
    save_image(Path("in/1.png"), small_image[:36])
    status, output = run_fdd(*command, "in", "-o", "out")
    assert (status, output.count(".png: out of memory"), len(list_visible_files(Path("out")))) == (1, 1, 1)


def test_version_1_output_is_up_to_date_if_weights_are_unchanged(run_fdd, small_image):
    shutil.copytree(STORED_DIRECTORY / "journal-1", "old")
    assert "1 up to date" in run_fdd("restore", "old/in", "-o", "old/untreated", "--method", "none")[1]


@pytest.mark.parametrize(
    ("method", "stored_fingerprint"),
    [("paper", "0666b3389bdc961ccb1e9be1eb940c1e"), ("diffpure", "a381da26c990f8318aa7c9e6ca359f05")],
)
def test_version_1_fingerprints_of_old_prior_are_outdated(method, stored_fingerprint):
    assert version1.compute_version_1_fingerprints(Settings(method))[stored_fingerprint] is False


# Sends itself a signal when the third output is renamed to its final path. A shell's background job starts with SIGINT
# ignored, so the default handler is reinstalled.
INTERRUPTED_RUN_SCRIPT = """
import itertools, os, pathlib, signal, sys
from fdd.cli.main import main
signal_number = int(sys.argv.pop(1))
rename_counter = itertools.count(1)
original_replace = pathlib.Path.replace
def replace_and_signal(temporary_path, output_path):
    original_replace(temporary_path, output_path)
    if next(rename_counter) == 3:
        os.kill(os.getpid(), signal_number)
pathlib.Path.replace = replace_and_signal
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_run_resumes_without_rewriting_outputs(run_fdd, small_image, signal_number):
    for seed in range(16):
        save_image(Path(f"in/{seed}.png"), add_noise(small_image, seed=seed))
    arguments = ("restore", "in", "-o", "out", *NOISE)
    command = [sys.executable, "-c", INTERRUPTED_RUN_SCRIPT, str(int(signal_number)), *arguments]
    process = subprocess.run(command, capture_output=True)
    assert process.returncode != 0
    assert b"Traceback" not in process.stderr
    finished_inodes = {name: Path("out", name).stat().st_ino for name in list_visible_files(Path("out"))}
    assert 3 <= len(finished_inodes) < 16
    assert f"{16 - len(finished_inodes)} restored" in run_fdd(*arguments)[1]
    assert all(Path("out", name).stat().st_ino == inode for name, inode in finished_inodes.items())
    assert len([load_image(path) for path in Path("out").iterdir() if path.name != ".fdd-journals"]) == 16


@pytest.mark.parametrize("command", [RESTORE_COMMAND, CORRUPT_COMMAND])
def test_full_disk_is_reported_and_leaves_no_partial_file(run_fdd, small_image, command):
    save_image(Path("in/x.png"), small_image)
    with simulate_full_disk():
        status, output = run_fdd(*command, "in", "-o", "out")
    assert status == 1
    assert "failed: in/x.png: out/" in output
    assert "x.png: File too large" in output
    assert not [path for path in Path("out").rglob("*") if path.is_file()]
    assert run_fdd(*command, "in", "-o", "out")[0] == 0


def test_concurrent_hosts_write_separate_journal_files(small_image, monkeypatch):
    for seed in range(12):
        save_image(Path(f"in/{seed}.png"), add_noise(small_image, seed=seed))
    manifest = build_manifest([Path("in")], Path("out"))
    settings = Settings(method="none")
    runs = []
    for host, jobs in (("first", manifest.jobs), ("second", manifest.jobs[::-1])):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        runs.append(restore_files(replace(manifest, jobs=jobs), settings, WriteOptions()))
        assert next(runs[-1]).status == "unchanged"
    assert not [result for pair in zip(*runs, strict=True) for result in pair if result.status == "failed"]
    assert len(list(Path("out/.fdd-journals").iterdir())) == 2
    assert {result.status for result in restore_files(manifest, settings, WriteOptions())} == {"up to date"}


def test_unsupported_media_fails_and_other_files_are_copied(run_fdd, small_image):
    save_image(Path("in/still.tga"), small_image)
    save_image(Path("in/raw.pef"), small_image, format="TIFF")
    save_image(Path("in/no-suffix"), small_image, format="JPEG")
    Path("in/clip.ts").write_bytes(b"G@\x11\x10\0".ljust(188, b"\xff") * 4)
    Path("in/script.ts").write_text("export const x = 1;")
    np.save("in/array.npy", small_image)
    Path("in/depth").mkdir()
    Path("in/depth/0.pfm").write_bytes(b"Pf\n1 1\n-1\n\0\0\0\0")
    for command in (("restore",), CORRUPT_COMMAND):
        status, output = run_fdd(*command, "in", "-o", command[0])
        assert status == 1
        failed = [line.split(": ")[1] for line in output.splitlines() if line.startswith("failed")]
        assert failed == ["in/clip.ts", "in/no-suffix", "in/raw.pef", "in/still.tga"]
    assert list_visible_files(Path("restore")) == ["array.npy", "depth/0.pfm", "script.ts"]


def test_corrupt_writes_chain_with_evaluated_pixels(run_fdd, small_image):
    chain = "contrast@2+gaussian_noise@1"
    alpha = small_image[..., 0]
    input_path = save_image(Path("0.png"), np.dstack([small_image, alpha]))
    assert run_fdd("corrupt", input_path, "-o", "out", "--corruption", chain)[0] == 0
    expected = np.dstack([corrupt_image(small_image, Condition(chain, 0)), alpha])
    assert np.array_equal(load_image(f"out/{chain}/0/0.png"), expected)
    assert len(build_job_groups(input_path, Path("out"), parse_conditions(["mixed"], [5]))[0]) == 10


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("absent", "-o", "out"), "no such file"),
        (("empty", "-o", "out"), "no images"),
        ((".", "-o", "out.png"), "out.png is a file name"),
        (("x.png", "-o", "out.mp4"), "both must be images"),
        (("x.png", "-o", "out", "--format", "doc"), "unknown format"),
        (("x.png", "-o", "out", "--method", "best"), "unknown method"),
    ],
)
def test_invalid_arguments_print_one_line_and_write_nothing(
    run_fdd, tmp_path, noisy_image, arguments, expected_message
):
    save_image(tmp_path / "x.png", noisy_image)
    (tmp_path / "empty").mkdir()
    status, output = run_fdd("restore", *arguments)
    assert (status, len(output.splitlines())) == (1, 1)
    assert expected_message in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "x.png"]
