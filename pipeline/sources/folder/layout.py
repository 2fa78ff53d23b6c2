"""What the folders above each image mean: a split, a class, a patient, or nothing."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from pipeline.formats.tables import fold
from pipeline.sharding.splits import split_named
from pipeline.sources.split_names import BESIDE_A_SPLIT, splits_among, words_of

# Folders that only hold files. All but the first set may also be classes, so they count only if they stand alone.
IMAGE_FOLDERS = {"images", "imgs", "img", "jpegimages"}
UNSORTED_FOLDERS = {"all", "unlabeled", "unlabelled", "unknown"}
PLAIN_FOLDERS = {
    *("image", "photos", "pictures", "pics", "data", "dataset", "files", "dicom", "dicoms", "jpg", "jpeg", "png"),
    *("raw", *IMAGE_FOLDERS, *UNSORTED_FOLDERS),
}
MASK_FOLDERS = re.compile(r".*(masks?|segmentation(s|class|object)?|groundtruths?)|labels?|annotations?")
# A numbered part of a download: images_001, part-0007, batch 2.
PART = re.compile(
    r"(images?|imgs?|part|shard|chunk|batch|fold|folder|dir|archive|vol|volume|data)\d+|.*(part|batch)\d+"
)
PATIENT = re.compile(r"(patient|pat|subject|sub|case|study)(id)?\d+")

Parts = tuple[str, ...]


@dataclass
class Layout:
    """The meaning of each folder that holds images, by its relative name.

    Attributes:
        splits: Its split, or None if it is in none. Empty if there are no splits.
        labels: The folder in its path that may be its class or its group, or None.
        split_folders: The names of the folders that are splits, with their splits.
        wrappers: The folders that were looked through.
    """

    splits: dict[str, str | None] = field(default_factory=dict)
    labels: dict[str, str | None] = field(default_factory=dict)
    split_folders: dict[str, str] = field(default_factory=dict)
    wrappers: dict[str, None] = field(default_factory=dict)


def read_layout(folders: Mapping[str, int]) -> Layout:
    """Read [WRAPPER/][SPLIT/][WRAPPER/][CLASS/] or CLASS/SPLIT/ from the folders, each with its number of images."""
    layout = Layout()
    paths = _unwrapped({folder: tuple(filter(None, folder.split("/"))) for folder in folders}, folders, layout, ())
    if not _top_splits(paths.values()) and (top := _only_top_with_splits(paths.values())):
        layout.wrappers[top] = None  # whatever lies beside it, such as samples/, is in no split
        paths = {folder: path[1:] if path[:1] == (top,) else () for folder, path in paths.items()}
    layout.split_folders, level = _top_splits(paths.values()), 0
    if not layout.split_folders:
        layout.split_folders, level = _splits_inside_classes(paths.values()), 1

    parts: dict[str | None, dict[str, Parts]] = defaultdict(dict)
    for folder, path in paths.items():
        own = path[level] if len(path) > level and path[level] in layout.split_folders else None
        parts[own][folder] = path[:level] + path[level + 1 :] if own else path
        if layout.split_folders:
            layout.splits[folder] = layout.split_folders[own] if own else None
    if layout.split_folders:
        layout.labels = dict.fromkeys(parts.pop(None, {}))

    # A folder that is one class among several in some split is that class in every split, whatever it is called.
    tops = [_tops(part.values()) for part in parts.values()]
    known = {top for own in tops if len(own) > 1 and not all(map(_is_plain, own)) for top in own}
    for part in parts.values():
        for folder, path in _unwrapped(part, folders, layout, known).items():
            name = path[0] if path and fold(path[0]) not in IMAGE_FOLDERS else ""
            is_label = name and (name in known or not (_is_plain(name) or name in layout.split_folders))
            layout.labels[folder] = name if is_label else None
    return layout


def mask_folders(folders: Collection[str]) -> set[str]:
    """The folders of masks: those such as cat/masks, where there is also a cat/images."""
    paths = {folder: folder.split("/") for folder in folders}
    beside: dict[Parts, set[str]] = defaultdict(set)
    for path in paths.values():
        for at, name in enumerate(path):
            beside[tuple(path[:at])].update([] if MASK_FOLDERS.fullmatch(fold(name)) else [name])
    with_images = {above for above, names in beside.items() if _are_pictures(names)}
    return {
        folder
        for folder, path in paths.items()
        if any(tuple(path[:at]) in with_images and MASK_FOLDERS.fullmatch(fold(name)) for at, name in enumerate(path))
    }


def doubtful_masks(layout: Layout) -> list[str]:
    """The folders that are named as masks are, and are read as pictures with no class of that name."""
    return [
        folder
        for folder, label in layout.labels.items()
        if any(
            MASK_FOLDERS.fullmatch(fold(name)) for name in folder.split("/") if name not in (label, *layout.wrappers)
        )
    ]


def shared_subfolders(layout: Layout) -> list[str]:
    """The folders that every label's folder holds. If there are several, they may be the real classes."""
    inside: dict[str, set[str]] = defaultdict(set)
    for folder, label in layout.labels.items():
        if label:
            names = folder.split("/")
            inside[label].update(names[names.index(label) + 1 :][:1])
    shared = set.intersection(*inside.values()) if inside else set()
    return sorted(name for name in shared if not _is_plain(name) and name not in layout.split_folders)


def are_parts(names: Collection[str]) -> bool:
    return all(PART.fullmatch(fold(name)) for name in names)


def are_patients(names: Collection[str]) -> bool:
    return all(PATIENT.fullmatch(fold(name)) for name in names)


def may_be_shards(names: Collection[str]) -> bool:
    """Whether these are named as img2dataset's shards are, or by the start of a hash. Classes may be, too."""
    is_padded = all(map(str.isdecimal, names)) and min(map(len, names)) > 2 and min(names).startswith("0")
    is_hashed = all(re.fullmatch(r"[0-9a-f]{2,3}", name) for name in names) and not all(map(str.isalpha, names))
    return len(set(map(len, names))) == 1 and (is_padded or (is_hashed and not all(map(str.isdecimal, names))))


def _are_pictures(names: Collection[str]) -> bool:
    """Whether masks beside these folders are theirs. Beside `photos` and `drawings`, `masks` is a class."""
    folded = set(map(fold, names))
    are_plain = bool(names) and all(map(_is_plain, names)) and not folded & UNSORTED_FOLDERS
    return are_plain or bool(folded & {*IMAGE_FOLDERS, "image"})


def _is_plain(name: str) -> bool:
    """Whether a folder's name says only that it holds images, or those of a split: `images`, `test_images`."""
    words = words_of(name)
    has_split = len(words) > 1 and any(map(split_named, words))
    return fold(name) in PLAIN_FOLDERS or (has_split and all(split_named(w) or w in BESIDE_A_SPLIT for w in words))


def _tops(paths: Iterable[Parts]) -> set[str]:
    return {path[0] for path in paths if path}


def _unwrapped(
    paths: dict[str, Parts], sizes: Mapping[str, int], layout: Layout, known: Collection[str]
) -> dict[str, Parts]:
    """The paths without the folders at their start that only wrap others: a lone one, or the parts of a download."""
    while True:
        tops = _tops(paths.values())
        below = {folder: path[1:] for folder, path in paths.items()}
        loose = sum(sizes[folder] for folder, path in paths.items() if len(path) == 1)
        deeper = sum(sizes[folder] for folder, path in below.items() if path)
        # A wrapper of several folders may hold a stray image, such as a preview.
        if not tops or (loose and (loose >= deeper or len(_tops(below.values())) < 2)):
            return paths
        (first, *others), inner = sorted(tops), _tops(below.values())
        if not others:
            is_split = not layout.split_folders and splits_among(tops) and not splits_among(inner)
            is_repeated = first in layout.split_folders or first in inner
            wraps = (
                first not in known and not is_split and (is_repeated or _is_plain(first) or _leads_on(below.values()))
            )
        else:
            wraps = are_parts(tops)
        if not wraps:
            return paths
        layout.wrappers |= dict.fromkeys(sorted(tops))
        paths = below


def _leads_on(paths: Collection[Parts]) -> bool:
    """Whether these paths hold a split, or part into several folders that are not all plain."""
    for level in range(max(map(len, paths))):
        names = {path[level] for path in paths if len(path) > level}
        if len(names) > 1:
            return bool(splits_among(names)) or not all(map(_is_plain, names))
        if splits_among(names):
            return True
    return False


def _top_splits(paths: Collection[Parts]) -> dict[str, str]:
    """The top folders that are splits. Among classes, `train` is a vehicle and `test` may be anything."""
    tops = _tops(paths)
    splits = splits_among(tops)
    is_nested = any(len(path) > 1 and path[0] in splits for path in paths)
    return splits if len(splits) == len(tops) or len(splits) > 1 or is_nested else {}


def _only_top_with_splits(paths: Collection[Parts]) -> str | None:
    """The top folder that holds splits with folders in them, if just one does."""
    inner: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        if len(path) > 2:
            inner[path[0]].add(path[1])
    found = [top for top, names in inner.items() if len(set(splits_among(names).values())) > 1]
    return found[0] if len(found) == 1 and not _splits_inside_classes(paths) else None


def _splits_inside_classes(paths: Collection[Parts]) -> dict[str, str]:
    """The second folders, if each top folder has splits inside: cat/train, cat/test, dog/train, dog/test."""
    splits = splits_among({path[1] for path in paths if len(path) > 1})
    with_splits = {path[0] for path in paths if len(path) > 1 and path[1] in splits}
    return splits if len(set(splits.values())) > 1 and with_splits == _tops(paths) else {}
