"""Which category of a COCO file each of a model's labels stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def tie_labels(names: Mapping[Any, str], classes: Sequence[str], file: Path) -> tuple[dict[int, Any], str | None]:
    """Return the category id of each label, and what the user should know about that.

    Args:
        names: The file's categories, by id.
        classes: The model's classes, by label. Empty if they are not known.
    """
    by_name = {name: category for category, name in names.items()}
    unknown = [name for name in classes if name not in by_name]
    if not unknown:
        # As in mmdet's training, labels follow the file's order, whatever the order of the names.
        return dict(enumerate(key for key, name in names.items() if name in classes or not classes)), None
    if len(unknown) < len(classes):
        notice = (
            f"{file.name} lacks {len(unknown)} of the model's classes, such as {unknown[0]!r}. mAP leaves them out."
        )
        return {label: by_name[name] for label, name in enumerate(classes) if name in by_name}, notice
    notice = f"No category of {file.name} has the name of one of the model's classes, so mAP pairs them in order."
    return dict(enumerate(names)), notice
