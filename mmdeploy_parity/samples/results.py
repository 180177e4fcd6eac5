"""A COCO results file, tied to the images of a run."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mmdeploy_parity.detections import HIGHEST_SCORE, Detections
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import read_text, readable_name
from mmdeploy_parity.samples.images import ImageSample

_FORM = 'It must be a list of {"image_id": ..., "category_id": ..., "bbox": [x, y, width, height], "score": ...}.'


@dataclass(frozen=True)
class Results:
    """Another program's detections.

    Attributes:
        detections: By sample name, for the images that the file covers.
        foreign_ids: The image ids that are none of the run's.
        label_of: Gives the label for a category id. An id of no class gets a label of none.
    """

    file: Path
    detections: Mapping[str, Detections]
    foreign_ids: Sequence[str]
    label_of: Callable[[int], int]

    @property
    def cut_off(self) -> float:
        """The lowest score. It is 0 for scores on another scale, such as percent, which are judged as they are."""
        scores = np.concatenate([found.scores for found in self.detections.values()])
        scores = scores[np.isfinite(scores)]
        return 0.0 if scores.max(initial=0) > HIGHEST_SCORE else float(scores.min(initial=1))


def read_results(
    file: Path, samples: Sequence[ImageSample], image_ids: Mapping[str, Any] | None, categories: Mapping[int, Any]
) -> Results:
    """Read and check a results file.

    Args:
        image_ids: A COCO file's ids, by sample name. Without them, an image's id is its file's name.
        categories: The category id of each label.
    """
    rows = defaultdict(list)
    for number, entry in enumerate(_entries(file, _FORM)):
        rows[_key(entry.get('image_id'))].append(_numbers(entry, number, file))
    tables, foreign = _by_sample(rows, samples, image_ids, file)
    label_of = _labeller(categories)
    arrays = {sample.name: np.array(tables[sample.name]) for sample in samples if sample.name in tables}
    used = {int(category) for table in arrays.values() for category in table[:, 5]}
    # Ids that are off by one are a fault to prove, and no reason to refuse the file.
    if not any(-1 <= label_of(category) <= max(categories) + 1 for category in used):
        known = ', '.join(map(str, list(categories.values())[:5]))
        raise InputError(
            f"No category_id in {file} is that of a class: the first is {min(used)}. The model's begin {known}."
        )
    return Results(file, {name: _detections(table, label_of) for name, table in arrays.items()}, foreign, label_of)


def entries_by_image(
    file: Path, samples: Sequence[ImageSample], image_ids: Mapping[str, Any] | None, form: str
) -> tuple[dict[str, list], list[str]]:
    """Return a file's entries by sample name, whatever they hold, and the ids that belong to no sample.

    Args:
        form: Says what the file must be like, for the errors.
    """
    rows = defaultdict(list)
    for number, entry in enumerate(_entries(file, form)):
        if 'image_id' not in entry:
            raise InputError(f'Entry {number} of {file} has no "image_id". {form}')
        rows[_key(entry['image_id'])].append(entry)
    return _by_sample(rows, samples, image_ids, file)


def _by_sample(
    rows: Mapping[str, list], samples: Sequence[ImageSample], image_ids: Mapping[str, Any] | None, file: Path
) -> tuple[dict[str, list], list[str]]:
    """Turn the rows of each image id into those of each sample. Also return the ids that belong to no sample."""
    names = _by_file_name(samples) if image_ids is None else {_key(key): name for name, key in image_ids.items()}
    tables: dict[str, list] = defaultdict(list)
    ids: dict[str, list[str]] = defaultdict(list)
    foreign = []
    for image_id, table in rows.items():
        name = names.get(image_id)
        if name is None and image_ids is None:
            name = _named_by_path(image_id, names)
        if name is None:
            foreign.append(image_id)
        else:
            tables[name] += table
            ids[name].append(image_id)
    _require_one_folder_each(ids, file)
    if not tables:
        rule = "Without a COCO file as --test-img, it is the file's name" if image_ids is None else 'The ids look like'
        example = samples[0].name if image_ids is None else next(iter(names))
        raise InputError(f'No image_id in {file} is that of a test image: the first is {foreign[0]}. {rule}: {example}')
    if image_ids is None:
        _refuse_counted_ids(rows, foreign, [sample.name for sample in samples if sample.name not in tables], file)
    return tables, foreign


def _entries(file: Path, form: str) -> list[dict]:
    try:
        entries = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise InputError(f'{file} is not JSON ({error}). {form}') from None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f'{file} is no COCO results file. {form}')
    if not entries:
        raise InputError(f'{file} holds no results, so it does not show which images were run. Run some that have any.')
    return entries


def _numbers(entry: Mapping[str, Any], number: int, file: Path) -> list[float]:
    for key in ('image_id', 'category_id', 'bbox', 'score'):
        if key not in entry:
            raise InputError(f'Entry {number} of {file} has no "{key}". {_FORM}')
    try:
        x, y, width, height = map(float, entry['bbox'])
        row = [x, y, x + width, y + height, float(entry['score']), float(entry['category_id'])]
    except (TypeError, ValueError, OverflowError):
        row = []
    if not row or not row[5].is_integer() or abs(row[5]) > 2**53:
        raise InputError(f'Entry {number} of {file} has a bbox, score or category_id of the wrong form. {_FORM}')
    return row


def _key(image_id: Any) -> str:
    """Make 7, 7.0 and "7" one id, as the writers of JSON in other languages do not tell them apart."""
    return str(int(image_id) if isinstance(image_id, float) and image_id.is_integer() else image_id)


def _by_file_name(samples: Sequence[ImageSample]) -> dict[str, str]:
    """Return the samples' names by each spelling that only one of them has. The more exact spellings prevail."""
    names: dict[str, str] = {}
    for spell in (_number, lambda path: readable_name(path.stem), lambda path: readable_name(path.name)):
        spellings = [(spell(sample.path), sample.name) for sample in samples]
        counts = Counter(spelling for spelling, _ in spellings)
        names.update((spelling, name) for spelling, name in spellings if counts[spelling] == 1)
    return {**names, **{sample.name: sample.name for sample in samples}}


def _number(path: Path) -> str:
    """A number in JSON has no leading zeros: COCO's 000000000139.jpg has the id 139."""
    return str(int(path.stem)) if path.stem.isdecimal() else readable_name(path.stem)


def _refuse_counted_ids(ids: Collection[str], foreign: Sequence[str], absent: Sequence[str], file: Path) -> None:
    """Ids that count the images, as a COCO file's often do, match the numbers in some file names by accident."""
    if not (foreign and absent and all(image_id.isdecimal() for image_id in ids)):
        return
    if max(map(int, ids)) <= len(ids) + len(absent):
        raise InputError(
            f'The image ids in {file} may count the images or be the numbers in their names: no test image has the '
            f"number {foreign[0]}, and no id is that of {absent[0]}. Write each file's name as its image_id, or give "
            '--test-img the COCO file that defines the ids.'
        )


def _require_one_folder_each(ids: Mapping[str, Sequence[str]], file: Path) -> None:
    """Refuse paths that end alike, since they name different images and the run has only one of them."""
    for name, spellings in ids.items():
        paths = [spelling for spelling in spellings if _as_path(spelling).parent.name]
        if len(set(map(_as_path, paths))) > 1:
            raise InputError(
                f'{file} has the image ids {paths[0]} and {paths[-1]}, and either could be the test image {name}. '
                'Give --test-img the folder that holds both, or keep the entries of one.'
            )


def _as_path(image_id: str) -> PurePosixPath:
    return PurePosixPath(image_id.replace('\\', '/'))


def _named_by_path(image_id: str, names: Mapping[str, str]) -> str | None:
    """Take a path on another machine for the image whose name it ends in."""
    parts = _as_path(image_id).parts
    endings = ('/'.join(parts[start:]) for start in range(len(parts)))
    return next((names[ending] for ending in endings if ending in names), None)


def _labeller(categories: Mapping[int, Any]) -> Callable[[int], int]:
    labels = {int(category): label for label, category in categories.items()}
    lowest, highest = min(labels), max(labels)

    def label_of(category: int) -> int:
        if category in labels:
            return labels[category]
        if category < lowest:
            return category - lowest
        return max(categories) + (category - highest if category > highest else highest + category)

    return label_of


def _detections(table: np.ndarray, label_of: Callable[[int], int]) -> Detections:
    labels = np.array([label_of(int(category)) for category in table[:, 5]], np.int64)
    return Detections(table[:, :4].astype(np.float32), table[:, 4].astype(np.float32), labels)
