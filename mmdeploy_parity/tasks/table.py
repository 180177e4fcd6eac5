"""The codebases that have a task. Importing this module puts all their causes into the catalogue."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.explain.causes import registered  # noqa: F401
from mmdeploy_parity.tasks.codebases.task import ClassificationTask, CodebaseTask, PoseTask, SegmentationTask

CODEBASE_TASKS: Sequence[type[CodebaseTask]] = (SegmentationTask, PoseTask, ClassificationTask)
