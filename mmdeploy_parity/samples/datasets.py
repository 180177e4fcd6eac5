"""Whole sets of images: list files, COCO annotation files, and seeded subsets of them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import absolute, read_text, require_file
from mmdeploy_parity.samples.images import ImageSample, find_images, name_images

# x1, y1, x2, y2 in the image's pixels.
Box = tuple[float, ...]

_LIST_SUFFIXES = ('.txt', '.lst', '.list')
# A few missing files are skipped with a warning, so one look does not settle where the images are.
_PROBED_NAMES = 50


@dataclass(frozen=True)
class Annotations:
    """Ground truth in COCO's format.

    Attributes:
        image_ids: The id of each annotated image, by its path.
        classes: The dataset's class names, where a dataloader gives them.
        metric_options: The arguments that the model config gives to mmdet's ``CocoMetric``.
    """

    file: Path
    image_ids: Mapping[Path, Any]
    classes: Sequence[str] = ()
    metric_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Labels:
    """Ground truth in a codebase's own form.

    Attributes:
        dataset: The codebase's dataset, and ``metrics`` the configs of its evaluator.
        indices: Each sample's position in the dataset, by name.
    """

    dataset: Any
    metrics: list[dict[str, Any]]
    indices: Mapping[str, int]


@dataclass(frozen=True)
class Dataset:
    """The images of a run, and their ground truth if there is any.

    Attributes:
        built: The codebase's dataset that has listed them, if one has.
        boxes: By name, the box of each sample that stands for one object of its image.
    """

    samples: list[ImageSample]
    annotations: Annotations | None = None
    built: Any = None
    labels: Labels | None = None
    boxes: Mapping[str, Box] = field(default_factory=dict)


def find_dataset(sources: Iterable[str | Path], image_root: Path | None = None) -> Dataset:
    """Expand image files, folders, glob patterns, list files and a COCO file. Each image is taken once."""
    if image_root and not absolute(image_root).is_dir():
        raise InputError(f'The image root is not a folder: {image_root}')
    paths: list[Path] = []
    annotations = None
    for source in sources:
        suffix = '' if absolute(source).is_dir() else Path(source).suffix.lower()
        if suffix == '.json':
            if annotations:
                raise InputError('One run takes one annotation file. Check each in a run of its own.')
            listed, annotations = _read_coco(require_file(source, 'annotation file'), image_root)
            paths += listed
        elif suffix in _LIST_SUFFIXES:
            paths += _read_list(require_file(source, 'image list'), image_root)
        else:
            paths += (sample.path for sample in find_images([source]))
    return Dataset(name_images(paths), annotations)


def lists_images(source: str | Path) -> bool:
    """Tell whether a source is a list file or a COCO file."""
    return Path(source).suffix.lower() in ('.json', *_LIST_SUFFIXES) and not absolute(source).is_dir()


def check_sources(sources: Iterable[str | Path]) -> None:
    """Refuse a source that does not exist, without needing the settings that say where its images are."""
    for source in sources:
        if lists_images(source):
            require_file(source, 'list of images')
        else:
            find_images([source])


def _read_list(file: Path, image_root: Path | None) -> list[Path]:
    lines = (line.strip().strip('"') for line in read_text(file).splitlines())
    names = [line for line in lines if line and not line.startswith('#')]
    return _locate(names, file, [image_root] if image_root else [file.parent, Path.cwd()])


def _read_coco(file: Path, image_root: Path | None) -> tuple[list[Path], Annotations | None]:
    try:
        content = json.loads(read_text(file))
        names, ids = ([image[key] for image in content['images']] for key in ('file_name', 'id'))
        if not all(isinstance(value, (str, int, float)) for value in (*names, *ids)):
            raise TypeError('an id or a file name is neither text nor a number')
        annotated = bool(content.get('annotations'))
        if len(set(ids)) < len(ids):
            raise InputError(f'{file} gives one id to several images. Give each image its own.')
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f'{file} is no COCO annotation file ({describe(error)}). It needs "images", each with "id" and "file_name".'
        ) from None
    # COCO's own layout has annotations/instances_val2017.json beside val2017/.
    split = file.stem.rpartition('_')[2]
    guesses = [
        parent / sub for parent in (file.parent, file.parent.parent) for sub in (split, f'images/{split}', '', 'images')
    ]
    paths = _locate(list(map(str, names)), file, [image_root] if image_root else [*guesses, Path.cwd()])
    return paths, Annotations(file, dict(zip(paths, ids))) if annotated else None


def _locate(names: Sequence[str], file: Path, roots: Sequence[Path]) -> list[Path]:
    if not names:
        raise InputError(f'{file} lists no images.')
    names = [os.path.expanduser(name.replace('\\', '/')) for name in names]
    probed = names[:: max(1, len(names) // _PROBED_NAMES)]
    found = {root: sum(os.path.isfile(absolute(root) / name) for name in probed) for root in roots}
    root = max(found, key=found.__getitem__)
    if not found[root]:
        raise InputError(
            f'Cannot find the images that {file} lists, such as {names[0]}. Give their folder with --image-root.'
        )
    return [absolute(absolute(root) / name) for name in names]
