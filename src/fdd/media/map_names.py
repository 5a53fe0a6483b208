"""The names of label, mask and depth maps."""

import re
from pathlib import PurePath

MAP_KEYWORD = re.compile(
    r"label(s|ids?|trainids|maps?)?|masks?|annot(s|ations?)?|depth(s|maps?)?|disp(arity|arities)?|gt(fine|coarse)?"
    r"|(ground)?truth|seg(s|maps?|mentations?(class|object)?(aug)?)?|semantics?|instance(s|ids)?|panoptic|trimaps?"
    r"|(train|val|test)annot|ranges?|normals|flow|mattes?|saliency"
)
# The other words that the name of a map may consist of.
QUALIFIER = re.compile(
    r"train(ing)?|val(id|idation)?|test(ing)?|maps?|raw|ground|class(es)?|ids?|colou?r|rgb|png|img|images?|frame"
    r"|left|right|binary|pixel|proj|aligned|surface|optical"
)
IMAGE_DIRECTORY = re.compile(r"(jpeg)?images?|imgs?|photos?|rgb|(left|right)img8bit")
JPEG_SUFFIXES = (".jpg", ".jpeg")


def has_map_name(name: PurePath) -> bool:
    """Return whether any word of the path `name` is a map keyword, which is only a reason to check the content."""
    return name.suffix.lower() not in JPEG_SUFFIXES and any(map(MAP_KEYWORD.fullmatch, _split_words(name.as_posix())))


def is_named_as_map(name: PurePath) -> bool:
    """Return whether the stem or a directory of `name` is exactly a map name. Ancestors of `images` are ignored.

    >>> [is_named_as_map(PurePath(name, "0.png")) for name in ("train_labels/a", "long_range", "depth/images")]
    [True, False, False]
    """
    if name.suffix.lower() not in JPEG_SUFFIXES and _is_map_phrase(name.stem):
        return True
    for directory in reversed(name.parent.parts):
        if IMAGE_DIRECTORY.fullmatch(directory.lower()):
            return False
        if _is_map_phrase(directory) and not re.search(r"\d", re.sub(r"20\d\d", "", directory)):  # as in val2017
            return True
    return False


def _is_map_phrase(text: str) -> bool:
    words = [word for word in _split_words(text) if not QUALIFIER.fullmatch(word)]
    return bool(words) and all(map(MAP_KEYWORD.fullmatch, words))


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", text.lower())
