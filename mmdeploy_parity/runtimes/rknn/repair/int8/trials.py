"""Build, simulate and judge the candidates of a search, within a budget."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.errors import RunnerError, describe, log_error
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.runtimes.rknn.repair.edits import EditedBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import SpareWorker
from mmdeploy_parity.runtimes.rknn.toolkit.hybrid import PlanEdits
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.settings import Precision
from mmdeploy_parity.store.spool import Mapped


@dataclass(frozen=True)
class Exam:
    """The test samples. They choose among the candidates, and nothing is fitted to them.

    Attributes:
        inputs: For each sample, what the ONNX model takes.
        judge: Gives the verdict on each sample's outputs, by the limits of a precision.
        task: The kind of the comparator.
    """

    inputs: Sequence[Arrays]
    judge: Callable[[Sequence[Arrays], Precision], Judgement]
    task: str

    def run(self, engine: Engine, precision: Precision) -> Judgement:
        return self.judge(Mapped(engine, self.inputs), precision)


@dataclass(frozen=True)
class Candidate:
    """A build to try. ``fp16_share`` is that of its multiply-accumulates."""

    name: str
    edited: EditedBuild
    fp16_share: float = 0.0


@dataclass(frozen=True, eq=False)
class Trial:
    """A candidate as the toolkit has built it and the simulator has run it."""

    candidate: Candidate
    judgement: Judgement
    file: Path
    edits: PlanEdits
    traffic_bytes: int | None


class BuildTrials:
    """Runs candidates in a worker of its own, so that a crash or a timeout costs only that trial.

    Attributes:
        notes: What the user should know about the way the search went.
    """

    def __init__(self, exam: Exam, scratch: Path, budget: Budget, python: Path | None, progress: Progress):
        self.exam, self.scratch, self.budget, self.python, self.progress = exam, scratch, budget, python, progress
        self.done: list[Trial] = []
        self.notes: list[str] = []
        self._worker = SpareWorker(python)

    def run(self, candidate: Candidate) -> Trial | None:
        """Return None if the budget is spent, or if the toolkit fails."""
        if self.budget.exhausted:
            return None
        seconds = self.budget.seconds_left
        title = f'Trial {len(self.done) + 1}, with {seconds:.0f} s left: {candidate.name}'
        try:
            with self.budget.spending(), self.progress.step(title):
                self.done.append(self._try(candidate, time.monotonic() + seconds))
        except RunnerError as error:
            log_error(error)
            self.close()
            why = describe(error)[:300] if self.budget.seconds_left else 'The time ran out.'
            self.notes.append(f'The build "{candidate.name}" could not be tried. {why}')
            return None
        return self.done[-1]

    def _try(self, candidate: Candidate, deadline: float) -> Trial:
        model, file = RknnModel(candidate.edited.build), self.scratch / f'trial_{len(self.done)}.rknn'
        simulator = Simulator(self._worker.take(deadline=deadline), model.build, measures_traffic=True)
        simulator.export(file)

        def engine(inputs: Arrays) -> list[np.ndarray]:
            sized = model.at(inputs)
            return model.join(sized.infer(simulator, sized.right_feed(inputs)))

        judgement = self.exam.run(engine, model.precision)
        return Trial(candidate, judgement, file, simulator.edits, simulator.traffic_bytes)

    def close(self) -> None:
        self._worker.close()
