"""Tie the ids in a results file to a run's images and to its model's labels."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, read_text
from mmdeploy_parity.samples.categories import tie_labels
from mmdeploy_parity.samples.datasets import Annotations
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.results import Results, read_results


def read_tied_results(
    file: Path,
    samples: Sequence[ImageSample],
    annotations: Annotations | None,
    sources: Sequence[str | Path],
    classes: Sequence[str] | int,
) -> Results:
    """With a COCO file among the sources of the images, its ids count. Otherwise file names and labels do."""
    class_names, count = ((), classes) if isinstance(classes, int) else (classes, len(classes))
    categories: Mapping[int, Any] = dict(enumerate(range(count)))
    coco_file = annotations.file if annotations else _coco_file_among(sources)
    if coco_file is None:
        return read_results(file, samples, None, categories)
    content = json.loads(read_text(coco_file))
    if names := _category_names(content, coco_file):
        categories, _ = tie_labels(names, (annotations and annotations.classes) or class_names, coco_file)
    return read_results(file, samples, image_ids_of(samples, annotations, sources), categories)


def image_ids_of(
    samples: Sequence[ImageSample], annotations: Annotations | None, sources: Sequence[str | Path]
) -> dict[str, Any] | None:
    """Return the ids that a COCO file gives, by sample name. None if the images come from no such file."""
    if annotations:
        ids = annotations.image_ids
    elif coco_file := _coco_file_among(sources):
        ids = _ids_by_path(json.loads(read_text(coco_file))['images'], samples)
    else:
        return None
    return {sample.name: ids.get(sample.path, sample.name) for sample in samples}


def _coco_file_among(sources: Sequence[str | Path]) -> Path | None:
    return next((absolute(source) for source in sources if Path(source).suffix.lower() == '.json'), None)


def _category_names(content: Mapping[str, Any], file: Path) -> dict[int, str]:
    try:
        return {int(category['id']): str(category['name']) for category in content.get('categories') or ()}
    except (KeyError, TypeError, ValueError):
        raise InputError(f'Each category in {file} needs a "name", and a whole number as its "id".') from None


def _ids_by_path(images: Sequence[dict], samples: Sequence[ImageSample]) -> dict[Path, Any]:
    """Return the ids of a COCO file that has no annotations, as for a test set."""
    listed = {PurePosixPath(str(image['file_name']).replace('\\', '/')).parts: image['id'] for image in images}
    ids = {}
    for sample in samples:
        endings = (sample.path.parts[start:] for start in reversed(range(len(sample.path.parts))))
        for ending in filter(listed.__contains__, endings):
            ids[sample.path] = listed[ending]
    return ids
