"""A results file for a classifier, a segmentor or a pose estimator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence
from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.files import require_file
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.called import CalledModel
from mmdeploy_parity.programs.results import RUNTIME, Coverage
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.result_ids import image_ids_of
from mmdeploy_parity.samples.results import entries_by_image
from mmdeploy_parity.samples.task_results import FORMATS, Entries
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.tasks.codebases.task import CodebaseTask


class TaskResults:
    """Reads and checks the file at once, and raises `InputError` if it cannot be used."""

    def __init__(self, job: Job, task: CodebaseTask):
        self._job, self._task, self._format = job, task, FORMATS[task.kind]
        self._file = require_file(job.settings.results or Path(), 'results file')
        self._form = f'It must be a list of {self._format.entry}.'
        # A pose estimator has a sample for each object of an image.
        objects: dict[Path, list[ImageSample]] = defaultdict(list)
        for sample in job.samples:
            objects[sample.path].append(sample)
        images = [replace(own[0], name=own[0].name.removesuffix('#1')) for own in objects.values()]
        ids = image_ids_of(images, job.dataset.annotations, job.settings.images)
        entries, self._foreign = entries_by_image(self._file, images, ids, self._form)
        self._found = [
            (objects[image.path], self._read(entries[image.name], objects[image.path]))
            for image in images
            if image.name in entries
        ]

    def open(self, shipped: ConvertedModel, reference: Callable[[ImageSample], Arrays]) -> ResultsOfTask:
        """``reference`` tells which entry belongs to which of an image's objects."""
        predictions: dict[str, Arrays] = {}
        for samples, rows in self._found:
            usable = [number for number, sample in enumerate(samples) if self._job.run.usable([sample])]
            for place, entry in _paired([samples[n] for n in usable], [rows[n] for n in usable], reference):
                predictions[samples[usable[place]].name] = rows[usable[place]][entry]
        coverage = Coverage(
            self._job.run, self._file, self._job.run.usable(self._job.samples), predictions, self._foreign
        )
        return ResultsOfTask(shipped, predictions, coverage)

    def _read(self, entries: Entries, samples: Sequence[ImageSample]) -> list[list[Arrays]]:
        """Return, for each of an image's samples, the predictions that it would have by each of the results."""
        try:
            results = self._format.read(entries, self._file.parent)
            return [[self._task.codebase.read_program(result, sample) for result in results] for sample in samples]
        except (KeyError, OSError, OverflowError, TypeError, ValueError) as error:
            fault = (
                f'it has no {error}' if isinstance(error, KeyError) else describe(error).removeprefix('ValueError: ')
            )
            image = entries[0].get('image_id')
            raise InputError(f'{self._file} cannot be read for the image {image}: {fault}. {self._form}') from None


class ResultsOfTask(CalledModel):
    def __init__(self, shipped: ConvertedModel, predictions: dict[str, Arrays], coverage: Coverage):
        super().__init__(RUNTIME, shipped, lambda sample: predictions[sample.name], coverage.not_checked())
        self.coverage = coverage

    def limits(self, evidence: Evidence) -> list[Limit]:
        """A program that fails on an image writes no entry for it."""
        return [Limit(verdict='inconclusive', reason=self.coverage.doubt())] if self.coverage.absent else []


def _paired(
    samples: Sequence[ImageSample], rows: Sequence[Sequence[Arrays]], reference: Callable[[ImageSample], Arrays]
) -> list[tuple[int, int]]:
    """Give each object the entry whose points are nearest to the reference's, as COCO's evaluation does."""
    if not samples or len(samples) == len(rows[0]) == 1:
        return [(0, 0)] * len(samples)
    distances = [[_distance(reference(sample), found) for found in row] for sample, row in zip(samples, rows)]
    return list(zip(*linear_sum_assignment(distances)))


def _distance(ours: Arrays, theirs: Arrays) -> float:
    if ours[0].shape != theirs[0].shape:
        return 0
    return float(np.nan_to_num(np.abs(ours[0] - theirs[0]).mean(), nan=1e9, posinf=1e9))
