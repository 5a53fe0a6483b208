"""Each dataset reader, on a small directory tree in the published layout."""

import contextlib
import json

import numpy as np
import pytest
import pyvips
from conftest import save_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from fdd.errors import DataError
from fdd.evaluation.corruptions import CLEAN, Condition
from fdd.evaluation.data.layouts import open_dataset
from fdd.evaluation.data.maps import read_map
from fdd.evaluation.data.samples import Classes
from fdd.evaluation.tasks.detection import COUNTED, CROWD, DIFFICULT

IMAGE = np.zeros((32, 40, 3), np.uint8)
FOG = Condition("fog", 3)
NAMES = Classes(names=["N/A", "person", "motorcycle", "potted plant"])
VOC = """<annotation><size><width>80</width><height>64</height></size>
<object><name>motorbike</name><difficult>0</difficult>
<bndbox><xmin>1</xmin><ymin>17</ymin><xmax>40</xmax><ymax>64</ymax></bndbox></object>
<object><name>pottedplant</name><difficult>1</difficult><part><name>leaf</name></part>
<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>8</xmax><ymax>8</ymax></bndbox></object></annotation>"""


def read_labels(root, task, classes=None, conditions=()):
    samples = open_dataset(root, task, classes or Classes(), conditions).samples
    return [sample.label.read(next(iter(sample.images.values())).read().shape[:2]) for sample in samples]


def make_stripes(*values):
    return np.resize(np.array(values, np.uint8), (32, 40))


def write_text_file(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding)


def test_cityscapes_ids_map_to_train_ids(tmp_path):
    save_image(tmp_path / "leftImg8bit/val/ulm/ulm_000001_000019_leftImg8bit.png", IMAGE)
    save_image(tmp_path / "leftImg8bit/train/jena/jena_000001_000019_leftImg8bit.png", IMAGE)
    save_image(
        tmp_path / "gtFine/val/ulm/ulm_000001_000019_gtFine_labelIds.png", make_stripes(0, 7, 8, 9, 17, 26, 30, 33)
    )
    (label,) = read_labels(tmp_path, "segmentation", Classes(19))
    assert label[0, :8].tolist() == [-1, 0, 1, -1, 5, 13, -1, 18]
    with pytest.raises(DataError, match="19 classes, and the model predicts 21"):
        read_labels(tmp_path, "segmentation", Classes(21))


def test_ade20k_labels_are_shifted_by_one(tmp_path):
    save_image(tmp_path / "images/validation/ADE_val_00000001.jpg", IMAGE)
    save_image(tmp_path / "annotations/validation/ADE_val_00000001.png", make_stripes(0, 1, 150))
    assert read_labels(tmp_path, "segmentation", Classes(150))[0][0, :3].tolist() == [-1, 0, 149]


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_label_map_is_read_in_any_image_mode(tmp_path, mode):
    save_image(tmp_path / "images/a.b.JPG", IMAGE)
    save_image(tmp_path / "labels/a.b.png", Image.fromarray(make_stripes(0, 2, 255)).convert(mode))
    assert read_labels(tmp_path, "segmentation", Classes(3))[0][0, :3].tolist() == [0, 2, -1]


@pytest.mark.parametrize(
    ("name", "label", "count", "expected_message"),
    [
        ("b.png", make_stripes(2), 3, r"a\.png has no match"),
        ("a.png", make_stripes(2)[:16], 3, r"a\.png is 40x16, and its image is 40x32"),
        ("a.png", make_stripes(2, 7), 3, r"a\.png contains the label 7"),
        ("a.png", make_stripes(0, 10), 21, "labels has 11 classes, and the model predicts 21"),
        ("a.png", np.dstack([make_stripes(1), make_stripes(2), make_stripes(0)]), 3, r"a\.png is in color"),
    ],
)
def test_invalid_label_error_names_the_file(tmp_path, name, label, count, expected_message):
    save_image(tmp_path / "images/a.png", IMAGE)
    save_image(tmp_path / "labels" / name, label)
    with pytest.raises(DataError, match=expected_message):
        read_labels(tmp_path, "segmentation", Classes(count))


@pytest.mark.parametrize(
    ("image", "depth"),
    [
        ("test/kitchen/rgb_00001.jpg", "test/kitchen/sync_depth_00001.png"),
        ("nyu2_test/00000_colors.png", "nyu2_test/00000_depth.png"),
    ],
)
def test_nyu_depth_is_scaled_cropped_and_limited(tmp_path, image, depth):
    millimeters = np.full((480, 640), 2500, np.uint16)
    millimeters[100, 100] = 12000
    save_image(tmp_path / image, np.zeros((480, 640, 3), np.uint8))
    save_image(tmp_path / "train/hall/rgb_00002.jpg", IMAGE)
    save_image(tmp_path / depth, millimeters)
    ((depths, max_depth),) = read_labels(tmp_path, "depth")
    assert (depths[45, 41], depths[470, 600], max_depth) == (2.5, 2.5, 10)
    assert np.count_nonzero(depths) == 426 * 560 - 1


DRIVE = "2011_09_26_drive_0002_sync"


@pytest.mark.parametrize(
    ("image", "depth"),
    [
        (
            f"2011_09_26/{DRIVE}/image_02/data/0000000005.png",
            f"val/{DRIVE}/proj_depth/groundtruth/image_02/0000000005.png",
        ),
        (
            f"image/{DRIVE}_image_0000000005_image_02.png",
            f"groundtruth_depth/{DRIVE}_groundtruth_depth_0000000005_image_02.png",
        ),
    ],
)
def test_kitti_depth_is_scaled_cropped_and_limited(tmp_path, image, depth):
    values = np.full((375, 1242), 20 * 256, np.uint16)
    values[200, 200:202] = 0, 90 * 256
    save_image(tmp_path / image, np.zeros((375, 1242, 3), np.uint8))
    save_image(tmp_path / depth, values)
    ((depths, max_depth),) = read_labels(tmp_path, "depth")
    assert (depths[153, 44], depths[370, 1196], max_depth) == (20, 20, 80)
    assert np.count_nonzero(depths) == (371 - 153) * (1197 - 44) - 2


@pytest.mark.parametrize(
    ("directories", "classes", "expected"),
    [
        (["n01440764", "n01530575"], Classes(1000), [0, 10]),
        (["Cat", "dog"], Classes(3, ["dog", "fox", "cat"]), [2, 0]),
        (["10", "2"], Classes(11, order="numeric"), [10, 2]),
        (["10", "2"], Classes(11, order="text"), [2, 3]),
        (["ant", "bee"], Classes(2), [0, 1]),
    ],
)
def test_class_directories_map_to_model_indices(tmp_path, directories, classes, expected):
    for directory in directories:
        save_image(tmp_path / directory / "x.JPEG", IMAGE)
    assert read_labels(tmp_path, "classification", classes) == expected
    save_image(tmp_path / "zebra/x.png", IMAGE)
    with pytest.raises(DataError, match="class"):
        read_labels(tmp_path, "classification", classes)


def test_imagenet_c_uses_stored_corruptions(tmp_path):
    save_image(tmp_path / "fog/3/n01530575/ILSVRC2012_val_00000001.JPEG", IMAGE + 3)
    save_image(tmp_path / "fog/5/n01530575/ILSVRC2012_val_00000001.JPEG", IMAGE + 5)
    dataset = open_dataset(tmp_path, "classification", Classes(1000), [FOG])
    assert dataset.stored_conditions == list(dataset.samples[0].images) == [FOG]
    assert dataset.samples[0].images[FOG].read().mean() == 3
    assert read_labels(tmp_path, "classification", Classes(1000), [FOG]) == [10]


def test_cifar_100_c_rows_are_selected_by_severity(tmp_path):
    np.save(tmp_path / "labels.npy", np.tile([99, 4], 5))
    np.save(tmp_path / "fog.npy", np.arange(10, dtype=np.uint8)[:, None, None, None] + IMAGE)
    np.save(tmp_path / "clean.npy", np.stack([IMAGE + 50, IMAGE + 51]))
    second = open_dataset(tmp_path, "classification", Classes(100), [FOG]).samples[1]
    assert second.images[FOG].read().mean() == 5
    assert second.images[CLEAN].read().mean() == 51
    assert second.label.read((32, 40)) == 4
    with pytest.raises(DataError, match=r"labels\.npy has 100 classes"):
        open_dataset(tmp_path, "classification", Classes(1000), [FOG])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pascal_voc_boxes_are_read_in_any_encoding(tmp_path, encoding):
    save_image(tmp_path / "JPEGImages/000001.jpg", IMAGE)
    save_image(tmp_path / "JPEGImages/000002.jpg", IMAGE)
    write_text_file(tmp_path / "Annotations/000001.xml", VOC, encoding)
    write_text_file(tmp_path / "ImageSets/Main/val.txt", "000001 \r\n\r\n", encoding)
    (boxes,) = read_labels(tmp_path, "detection", NAMES)
    assert boxes.corners[0].tolist() == [0, 0.25, 0.5, 1]
    assert (boxes.classes.tolist(), boxes.scores.tolist()) == ([2, 3], [COUNTED, DIFFICULT])
    with pytest.raises(DataError, match=r"000001\.xml contains the class 'motorbike'"):
        read_labels(tmp_path, "detection", Classes(names=["person"]))


def test_coco_boxes_and_categories_are_read(tmp_path):
    images = [{"id": index, "file_name": f"{index}.jpg", "width": 40, "height": 32} for index in (7, 8)]
    objects = [{"image_id": 7, "category_id": 64, "bbox": [10, 8, 20, 8], "iscrowd": 1}]
    content = {"images": images, "annotations": objects, "categories": [{"id": 64, "name": "potted plant"}]}
    write_text_file(tmp_path / "annotations/instances_val2017.json", json.dumps(content))
    write_text_file(tmp_path / "annotations/captions_val2017.json", "{}")
    for image in images:
        save_image(tmp_path / "val2017" / image["file_name"], IMAGE)
    first, second = read_labels(tmp_path, "detection", NAMES)
    assert first.corners.tolist() == [[0.25, 0.25, 0.75, 0.5]]
    assert (first.classes.tolist(), first.scores.tolist()) == ([3], [CROWD])
    assert not len(second.classes)
    assert read_labels(tmp_path, "detection")[0].classes.tolist() == [64]


@pytest.mark.parametrize(
    ("image", "label", "values", "count"),
    [
        ("rgb_anon/fog/val/a/a_1_rgb_anon.png", "gt/fog/val/a/a_1_gt_labelTrainIds.png", (0, 13, 255), 19),
        (
            "leftImg8bit_foggy/val/a/a_1_leftImg8bit_foggy_beta_0.01.png",
            "gtFine/val/a/a_1_gtFine_labelIds.png",
            (7, 26, 0),
            19,
        ),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png", (0, 13, 255), 21),
        ("images/val/a.jpg", "labels/val/a.png", (0, 13, 255), 14),
    ],
)
def test_segmentation_layouts_use_only_the_validation_split(tmp_path, image, label, values, count):
    save_image(tmp_path / image, IMAGE)
    save_image(tmp_path / image.replace("val", "train").replace("a.jpg", "b.jpg"), IMAGE)
    write_text_file(tmp_path / "ImageSets/Segmentation/val.txt", "a\n")
    save_image(tmp_path / label, make_stripes(*values))
    (actual,) = read_labels(tmp_path, "segmentation", Classes(count))
    assert actual[0, :3].tolist() == [0, 13, -1]


@pytest.mark.parametrize(
    ("task", "image", "label"),
    [
        ("segmentation", "images/a.png", "masks/a.png"),
        ("segmentation", "test/a.png", "testannot/a.png"),
        ("segmentation", "val/images/a.png", "val/labels/a.png"),
        ("segmentation", "a.jpg", "a.png"),
        (None, "rgb/a.png", "gt/a.png"),
        ("detection", "a.jpg", "a.xml"),
        ("classification", "a.jpg", "a.txt"),
    ],
)
def test_labels_in_unknown_layout_are_rejected(tmp_path, clean_image, task, image, label):
    save_image(tmp_path / image, clean_image)
    if label.endswith(".png"):
        save_image(tmp_path / label, np.repeat(np.arange(3, dtype=np.uint8), 75)[None].repeat(150, 0))
    else:
        write_text_file(tmp_path / label, "")
    with pytest.raises(DataError, match=f"{label} looks like"):
        open_dataset(tmp_path, task, Classes(3))


def test_depth_values_are_preserved_in_pgm_and_rgb16_png(tmp_path):
    millimeters = np.full((32, 40), 1500, np.uint16)
    for name in ("a", "b"):
        save_image(tmp_path / f"images/{name}.png", IMAGE)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.pgm").write_bytes(b"P5 40 32 10000\n" + millimeters.astype(">u2").tobytes())
    rgb_image = pyvips.Image.new_from_array(np.dstack([millimeters] * 3), interpretation="rgb16")
    rgb_image.write_to_file(str(tmp_path / "labels/b.png"))
    assert [label.depths.mean() for label in read_labels(tmp_path, "depth")] == [1.5, 1.5]


def test_unsupported_image_format_is_rejected(tmp_path):
    save_image(tmp_path / "ant/a.png", IMAGE)
    write_text_file(tmp_path / "ant/a.dng", "")
    write_text_file(tmp_path / "ant/b.HEIC", "")
    with pytest.raises(DataError, match=r"b\.HEIC: \.HEIC files are not supported"):
        read_labels(tmp_path, "classification", Classes(1))


def write_mask_dataset(root, *labels):
    for index, label in enumerate(labels):
        save_image(root / f"images/{index}.png", IMAGE)
        save_image(root / f"labels/{index}.png", label)
    return root


@pytest.mark.parametrize("white_level", [np.uint8(255), np.uint16(65535), True])
def test_white_level_of_binary_mask_is_foreground(tmp_path, white_level):
    root = write_mask_dataset(tmp_path, make_stripes(0), make_stripes(0, 1).astype(bool) * white_level)
    assert read_labels(root, "segmentation", Classes(2))[1][0, :2].tolist() == [0, 1]


def test_255_is_ignored_if_a_mask_also_has_class_1(tmp_path):
    root = write_mask_dataset(tmp_path, make_stripes(0, 255), make_stripes(0, 1, 255))
    assert read_labels(root, "segmentation", Classes(2))[0][0, :2].tolist() == [0, -1]


@pytest.mark.parametrize(
    ("labels", "count", "ignore_label", "expected_message"),
    [
        ([(0, 255)], 3, None, "0/255 masks, of 2 classes"),
        ([(0, 255)], 2, 255, "for 0/255 masks"),
        ([(0, 255), (0, 1)], 2, None, "both 0/1 and 0/255"),
    ],
)
def test_ambiguous_binary_masks_are_rejected(tmp_path, labels, count, ignore_label, expected_message):
    root = write_mask_dataset(tmp_path, *(make_stripes(*values) for values in labels))
    with pytest.raises(DataError, match=expected_message):
        open_dataset(root, "segmentation", Classes(count, is_confirmed=True), ignore_label=ignore_label)


@pytest.mark.parametrize("splits", [("train", "val"), ("test",), ("Training", "Validation"), ("day", "night")])
def test_split_directories_are_not_read_as_classes(tmp_path, splits):
    for split in splits:
        save_image(tmp_path / split / "ant/a.png", IMAGE)
        save_image(tmp_path / split / "bee/a.png", IMAGE)
    with pytest.raises(DataError, match=f"such as {tmp_path / splits[-1]}"):
        read_labels(tmp_path, "classification", Classes(2))


def test_train_is_a_valid_class_name_and_unknown_names_are_rejected(tmp_path):
    save_image(tmp_path / "cars/a.png", IMAGE)
    save_image(tmp_path / "train/a.png", IMAGE)
    assert read_labels(tmp_path, "classification", Classes(2)) == [0, 1]
    with pytest.raises(DataError, match="'cars', which the model does not predict"):
        read_labels(tmp_path, "classification", Classes(2, ["locomotive", "automobile"]))


def test_numbered_directories_require_an_order_if_it_is_ambiguous(tmp_path):
    for number in range(11):
        save_image(tmp_path / f"{number}/a.png", IMAGE)
    with pytest.raises(DataError, match="--class-order text"):
        open_dataset(tmp_path, "classification", Classes(11))
    assert read_labels(tmp_path, "classification", Classes(11, order="text")) == list(range(11))
    assert "read as numbers" in open_dataset(tmp_path, "classification", Classes(11, list("abcdefghijk"))).note
    as_text = Classes(11, sorted(map(str, range(11))))
    assert read_labels(tmp_path, "classification", as_text) == list(range(11))
    assert not open_dataset(tmp_path, "classification", as_text).note


def stack_alpha(values, alpha, channel_count=3):
    return np.dstack([make_stripes(*values)] * channel_count + [make_stripes(*alpha)])


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    ("values", "alpha"),
    [((255,), (0, 255)), ((0, 255), (0, 255)), ((0, 1), (0, 255)), ((0, 1), (255,)), ((0, 1), (0,)), ((255,), (0, 1))],
)
def test_mask_with_alpha_channel_is_read_as_displayed(tmp_path, values, alpha, channel_count):
    root = write_mask_dataset(
        tmp_path, stack_alpha(values, alpha, channel_count), stack_alpha((255,), (0,), channel_count)
    )
    label, empty_label = read_labels(root, "segmentation", Classes(2))
    assert (label[0, :2].tolist(), empty_label.max()) == ([0, 1], 0)


@pytest.mark.parametrize("values", [(0,), (255, 0), (1, 1, 2, 2)])
def test_alpha_channel_that_conflicts_with_the_values_is_rejected(tmp_path, values):
    with pytest.raises(DataError, match="alpha channel"):
        read_labels(write_mask_dataset(tmp_path, stack_alpha(values, (0, 255))), "segmentation", Classes(2))


def test_transparent_palette_index_must_be_the_background(tmp_path):
    root = write_mask_dataset(tmp_path, make_stripes(0))
    label = Image.fromarray(make_stripes(0, 1)).convert("P")
    save_image(root / "labels/0.png", label, transparency=0)
    assert read_labels(root, "segmentation", Classes(2))[0][0, :2].tolist() == [0, 1]
    save_image(root / "labels/0.png", label, transparency=1)
    with pytest.raises(DataError, match="alpha channel"):
        read_labels(root, "segmentation", Classes(2))


@pytest.mark.parametrize(
    ("dtype", "measured", "missing"),
    [
        ("uint16", 1500, 65535),
        ("int16", 1500, 32767),
        ("int32", 1500, 65535),
        ("uint32", 1500, 2**32 - 1),
        ("float16", 1.5, 65504),
        ("float32", 1.5, 65.535),
        ("float32", 1.5, 1e10),
        ("float64", 1.5, np.nan),
    ],
)
def test_depth_at_the_format_maximum_is_not_scored(tmp_path, dtype, measured, missing):
    save_image(tmp_path / "images/a.png", IMAGE)
    (tmp_path / "labels").mkdir()
    np.save(tmp_path / "labels/a.npy", np.resize(np.array([measured, missing], dtype), (32, 40)))
    assert read_labels(tmp_path, "depth")[0].depths[0, :2].tolist() == [1.5, 0]


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_label_map_orientation_matches_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_image(tmp_path / f"label{suffix}", np.arange(12, dtype=np.uint8).reshape(3, 4), exif=exif)
    with Image.open(path) as image:
        assert np.array_equal(read_map(path), ImageOps.exif_transpose(image))


def test_label_map_without_an_image_is_reported(tmp_path):
    save_image(write_mask_dataset(tmp_path, make_stripes(0, 1)) / "labels/orphan.png", make_stripes(0, 1))
    assert "orphan.png" in open_dataset(tmp_path, "segmentation", Classes(2)).note


@pytest.mark.parametrize("splits", [("Train", "Val"), ("training", "testing"), ("train2017", "val2017")])
def test_training_split_is_excluded_under_any_spelling(tmp_path, splits):
    for split in splits:
        save_image(tmp_path / f"images/{split}/a.png", IMAGE)
        save_image(tmp_path / f"labels/{split}/a.png", make_stripes(0, 1))
    samples = open_dataset(tmp_path, "segmentation", Classes(2)).samples
    assert [sample.name for sample in samples] == [f"images/{splits[1]}/a.png"]


@pytest.mark.parametrize("file_name", ["_annotations.coco.json", "result.json"])
def test_root_of_coco_splits_points_to_the_validation_split(tmp_path, file_name):
    for split in ("test", "train", "valid"):
        (write_coco_dataset(tmp_path / split) / "annotations.json").rename(tmp_path / split / file_name)
    with pytest.raises(DataError, match=f"as in {tmp_path / 'valid'}$"):
        read_labels(tmp_path, "detection", NAMES)
    with pytest.raises(DataError, match="looks like an annotation file"):
        read_labels(tmp_path / "valid", "segmentation", Classes(2))
    assert len(read_labels(tmp_path / "valid", "detection", NAMES)) == 1


def write_coco_dataset(root, image=(), box=(), category=()):
    save_image(root / "images/sub/a.png", IMAGE)
    content = {
        "images": [{"id": 1, "file_name": "sub/a.png", "width": 40, "height": 32} | dict(image)],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 8, 20, 8], "iscrowd": 0} | dict(box)],
        "categories": [{"id": 1, "name": "person"} | dict(category)],
    }
    write_text_file(root / "annotations.json", json.dumps(content))
    return root


@pytest.mark.parametrize(
    "changes",
    [
        {"image": {"id": "1", "width": "40", "height": 32.0, "file_name": "sub\\a.png"}},
        {"image": {"id": "frame", "width": None}, "box": {"image_id": "frame", "iscrowd": False}},
        {"box": {"image_id": "001", "category_id": 1.0, "iscrowd": "0", "bbox": ["10", "8", "20.0", 8]}},
        {"category": {"id": "1", "name": " Person"}, "box": {"iscrowd": None}},
    ],
)
def test_coco_numbers_may_be_strings(tmp_path, changes):
    (boxes,) = read_labels(write_coco_dataset(tmp_path, **changes), "detection", NAMES)
    assert [array.tolist() for array in boxes] == [[[0.25, 0.25, 0.75, 0.5]], [1], [COUNTED]]


@pytest.mark.parametrize(
    ("box", "expected_message"),
    [
        ({"image_id": 2}, "image_id 2"),
        ({"category_id": 2}, "category_id 2"),
        ({"iscrowd": "maybe"}, "iscrowd must be"),
        ({"bbox": [1, 2, "nan", 4]}, "bbox must be"),
        ({"bbox": [9, 9, -4, 4]}, "negative size"),
        ({"bbox": [0.2, 0.2, 0.5, 0.5]}, "fractions"),
    ],
)
def test_invalid_coco_field_is_named_in_the_error(tmp_path, box, expected_message):
    with pytest.raises(DataError, match=expected_message):
        read_labels(write_coco_dataset(tmp_path, box=box), "detection", NAMES)


JSON_VALUES = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=4), st.lists, max_leaves=5)
FIELDS = [("image", name) for name in ("id", "file_name", "width")] + [("category", "id"), ("category", "name")]


@settings(max_examples=50)
@given(
    st.sampled_from(FIELDS + [("box", name) for name in ("image_id", "category_id", "bbox", "iscrowd")]), JSON_VALUES
)
def test_arbitrary_coco_value_is_parsed_or_raises_data_error(tmp_path, field, value):
    with contextlib.suppress(DataError):
        (boxes,) = read_labels(write_coco_dataset(tmp_path, **{field[0]: {field[1]: value}}), "detection", NAMES)
        assert boxes.classes.tolist() == [1]


@pytest.fixture
def raw_kitti(tmp_path):
    """A camera that looks along the scanner's first axis, with a focal length of 10 pixels."""
    drive = tmp_path / "2011_09_26" / DRIVE
    camera = "calib_time: 09-Jan-2012 13:57:47\nS_rect_02: 40 32\nR_rect_00: 1 0 0 0 1 0 0 0 1\n"
    write_text_file(drive.with_name("calib_cam_to_cam.txt"), camera + "P_rect_02: 10 0 20 0 0 10 16 0 0 0 1 0")
    write_text_file(drive.with_name("calib_velo_to_cam.txt"), "R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 0")
    (drive / "velodyne_points/data").mkdir(parents=True)
    for frame in (5, 6, 7):
        save_image(drive / f"image_02/data/{frame:010}.png", IMAGE)
        points = [[20, -4, -8, 0], [10, -2, -4, 0], [-10, 0, 0, 0], [5, 50, 0, 0]]
        np.array(points, np.float32).tofile(drive / f"velodyne_points/data/{frame:010}.bin")
    save_image(
        tmp_path / f"train/{DRIVE}/proj_depth/groundtruth/image_02/0000000005.png", np.full((32, 40), 768, np.uint16)
    )
    return tmp_path


def test_kitti_split_uses_scans_unless_every_frame_has_a_depth_map(raw_kitti):
    def read_depths(*lines):
        write_text_file(raw_kitti / "split.txt", "\r\n".join(f"2011_09_26/{DRIVE}{line}" for line in lines))
        samples = open_dataset(raw_kitti, "depth", Classes(), split=raw_kitti / "split.txt").samples
        return [sample.label.read((32, 40)).depths for sample in samples]

    for scan in read_depths(" 0000000005 l", " 6 l"):
        assert (np.count_nonzero(scan), scan[19, 21]) == (1, 10)
    (annotated,) = read_depths("/image_02/data/0000000005.png a.png 721.5", "/image_02/data/0000000006.png None 721.5")
    assert annotated[20, 20] == 3
    with pytest.raises(DataError, match="lists frame 8 of"):
        read_depths(" 8 l")
    with pytest.raises(DataError, match="not a left frame"):
        read_depths(" 5 r")
