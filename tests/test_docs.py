"""The manual's examples run, its links resolve, and its references are complete."""

import inspect
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, add_noise, load_image, save_image

import fdd
from fdd.evaluation.results import Results
from fdd.evaluation.tasks.task import get_class_color

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "src/fdd/shipped/MODEL_CARD.md", *sorted(DOCS.glob("*.md"))]
QUICK_PAGE_NAMES = {"cameras.md", "temporal.md", "using.md"}  # their examples neither train nor apply corruptions
MODEL_SOURCE = (
    "from torch import nn\ndef segmenter():\n    return nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3))"
)
# The reference describes these overrides of `nn.Module` in prose.
UNLISTED_MEMBERS = {"Restorer": {"forward", "train"}, "Prior": {"forward"}}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(link)
    return broken_links


def read_reference_sections():
    """Return the text of each name's section in the Python reference."""
    text = (DOCS / "python.md").read_text()
    return dict(re.findall(r"^## `(\w+)`\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE))


def list_parameter_names(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def find_documented_parameters(section, method_name):
    """Return the parameter names in the table row of `method_name`, or None if it has no row."""
    match = re.search(rf"^\| `{method_name}\((.*?)\)` \|", section, re.MULTILINE)
    return match and re.findall(r"(?:^|, )(\w+)", match[1])


def list_example_pages():
    return [
        pytest.param(page, id=page.name, marks=() if page.name in QUICK_PAGE_NAMES else pytest.mark.slow)
        for page in PAGES
        if find_code_blocks(page, "(?:python|sh)")
    ]


@pytest.fixture
def example_directory(tmp_path, monkeypatch, clean_image):
    """The working directory, with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL_SOURCE)
    for index in range(2):
        image = clean_image[:64, 64 * index : 64 * (index + 1)]
        save_image(tmp_path / f"images/{index}.png", add_noise(image, 0.1 * index))
        save_image(tmp_path / f"degraded_frames/{index}.png", image // 8)
        save_image(tmp_path / f"data/images/{index}.png", image)
        save_image(tmp_path / f"data/labels/{index}.png", (image[..., 0] // 86).astype(np.uint8))
    return tmp_path


@pytest.mark.parametrize("page", list_example_pages())
def test_examples_run(page, run_fdd, example_directory):
    for code in find_code_blocks(page, "python"):
        variables = {"images": load_image(example_directory / "images/1.png"), "model": np.asarray}
        exec(re.sub(r"minutes=\d+", "steps=2", code), variables)
    for line in "".join(find_code_blocks(page, "sh")).splitlines():
        if line.startswith("fdd "):
            arguments = shlex.split(re.sub(r"--minutes \d+", "--steps 2", line), comments=True)[1:]
            status, output = run_fdd(*arguments)
            assert status == 0, (line, output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `fdd` user's guide\n```sh\n# comment\n```\n"
        "[a](#the-fdd-users-guide) [b](page.md) [c](page.md#comment) [d](#missing) [e](missing.md)"
    )
    assert find_broken_links(page) == ["page.md#comment", "#missing", "missing.md"]


def test_readme_links_to_every_page():
    linked_names = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked_names == {page.name for page in DOCS.glob("*.md")}


def test_cli_reference_is_current(tmp_path):
    (command,) = re.findall(r"^\$ (typer .+)", (DOCS / "architecture.md").read_text(), re.MULTILINE)
    arguments = shlex.split(command.replace("docs/cli.md", shlex.quote(str(tmp_path / "cli.md"))))
    subprocess.run([sys.executable, "-m", *arguments], check=True, capture_output=True)
    assert (DOCS / "cli.md").read_text() == (tmp_path / "cli.md").read_text(), f"regenerate it with: {command}"


def test_python_reference_has_a_section_for_each_public_name():
    assert sorted(read_reference_sections()) == sorted(fdd.__all__)


@pytest.mark.parametrize("name", sorted(set(fdd.__all__) - {"FddError", "Guide", "ImageError"}))
def test_python_reference_lists_parameters_and_fields_in_order(name):
    table = re.search(r"^\| (?:Parameter|Field) .*?\n\n", read_reference_sections()[name], re.DOTALL | re.MULTILINE)
    assert re.findall(r"^\| `(\w+)` \|", table[0], re.MULTILINE) == list_parameter_names(getattr(fdd, name))


@pytest.mark.parametrize("name", ["FrameStream", "Prior", "Restorer", "Settings"])
def test_python_reference_lists_methods_with_their_parameters(name):
    section = read_reference_sections()[name]
    for method_name, method in vars(getattr(fdd, name)).items():
        is_listed = not method_name.startswith("_") and method_name not in UNLISTED_MEMBERS.get(name, ())
        if inspect.isfunction(method) and is_listed:
            assert find_documented_parameters(section, method_name) == list_parameter_names(method), method_name


@pytest.mark.parametrize("method_name", ["row", "compare", "won_back"])
def test_python_reference_lists_parameters_of_results(method_name):
    documented = find_documented_parameters(read_reference_sections()["evaluate"], method_name)
    assert documented == list_parameter_names(getattr(Results, method_name))


@pytest.mark.slow
def test_demo_restores_every_sample(run_fdd, tmp_path):
    status, output = run_fdd("demo", "-o", tmp_path)
    assert status == 0
    assert "5 restored" in output
    assert load_image(tmp_path / "before-after.jpg").shape == (600, 1500, 3)


@pytest.mark.usefixtures("fake_backend")
def test_demo_draws_model_predictions(run_fdd, tmp_path):
    detections = "{'boxes': [[100, 50, 200, 150]], 'labels': [1], 'scores': [0.9]}"
    (tmp_path / "model.py").write_text(f"def detector():\n    return lambda images: [{detections}]")
    assert run_fdd("demo", "-o", tmp_path, "--task", "detection", "--model", tmp_path / "model.py:detector")[0] == 0
    grid = load_image(tmp_path / "before-after.jpg").astype(int)
    for top_edge in (grid[50:52, 105:195], grid[350:352, 1305:1395]):
        assert np.abs(top_edge.mean(2) - np.mean(get_class_color(1))).mean() < 25
