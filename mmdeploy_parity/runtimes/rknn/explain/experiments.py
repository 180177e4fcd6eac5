"""Run a case in the simulator with some of its suspected causes undone."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.errors import RunnerError, describe, log_error
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.graph.names import Names
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.results.tensors import TensorSummary
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, BuildChange
from mmdeploy_parity.runtimes.rknn.explain.feed import edited_feed
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import BUILD_SECONDS, SpareWorker, Worker
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.parts import SplitModel
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port, read_ports
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.samples.arrays import resampled
from mmdeploy_parity.store.spool import Mapped, Spool

CONTROL_PLATFORM = 'rk3588'
# An experiment's build that takes this many times as long as the user's has hung.
_PATIENCE, _MIN_PATIENCE_SECONDS = 30, 120
# Stands for an experiment that could not be run. It proves nothing either way.
NOT_RUN = Judgement('inconclusive', 'The experiment could not be run.', TensorSummary(), math.nan)
# Among the changes of a run, this one switches quantisation off.
IN_FP16 = BuildChange(None, '', '', 'Built the model in fp16.')
# This one changes only the chip, to show that the chip is not what an experiment in fp16 changes.
ON_CONTROL_CHIP = BuildChange(None, '', '', f'Built the model for {CONTROL_PLATFORM}.')


class BuildExperiments:
    """Runs experiments in a worker of its own, and remembers their results.

    Args:
        scratch: A folder for changed calibration data, which must outlive the builds that name it.

    Attributes:
        notes: What the user should know about the way the experiments went.
        all_ran: Whether the toolkit has run every one of them.
        last_trace: The latest layer trace by its changes, or None if it failed. More would take too much memory.
    """

    def __init__(self, case: BuildCase, scratch: Path, python: Path | None = None, progress: Progress | None = None):
        self.case = case
        self.model = case.model
        self.scratch = scratch
        self.progress = progress or Progress()
        self.notes: list[str] = []
        self.all_ran = True
        self.last_trace: dict[frozenset[BuildChange], Any] = {}
        self.graph = FixedGraph(case.model.onnx, case.inputs[0])
        self.names = Names(self.graph, case.modules)
        self.onnx = OnnxEngine(case.model.onnx, optimise=False)  # Such a session holds no memory between runs.
        self._usual_seconds = case.simulator.build_seconds if case.simulator else None
        self._worker = SpareWorker(python)
        self._live: tuple[object, Engine] | None = None
        self._judgements: dict[frozenset[BuildChange], Judgement] = {}
        self._outputs: dict[tuple[BuildChange, ...], Sequence[Arrays]] = {}
        self._rows: dict[object, list[list[Path]]] = {}

    def close(self) -> None:
        self._worker.close()
        self._live = None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def free_worker(self) -> Worker:
        """Return the worker for a new build, which ends the one that it holds."""
        self.progress.check_time()
        self._live = None
        patience = BUILD_SECONDS
        if self._usual_seconds is not None:
            patience = max(_MIN_PATIENCE_SECONDS, _PATIENCE * self._usual_seconds)
        return self._worker.take(deadline=self.progress.deadline, patience=patience)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Go on without an experiment that the toolkit refuses or dies of."""
        try:
            yield
        except RunnerError as error:
            log_error(error)
            self.close()
            self.progress.check_time()  # The worker is stopped at the deadline, which is no fault of the toolkit's.
            self.all_ran = False
            self.note(f'{what} could not be run. {describe(error)[:300]}')

    @cached_property
    def reference(self) -> Sequence[Arrays]:
        return Spool(map(self.onnx, self.progress.timed(self.case.inputs)))

    def judge(self, changes: Sequence[BuildChange]) -> Judgement:
        key = frozenset(changes)
        if key not in self._judgements:
            self._judgements[key] = NOT_RUN
            method = changes[-1].method if changes else 'Ran the model as it is.'
            with (
                self.attempt('An experiment'),
                self.progress.step(f'Experiment {len(self._judgements)}: {method[:-1]}'),
            ):
                self._judgements[key] = self.case.judge(self.outputs(changes))
        return self._judgements[key]

    def outputs(self, changes: Sequence[BuildChange]) -> Sequence[Arrays]:
        """Return each sample's outputs. Those of the latest run, and of the one with no change, stay on disk."""
        key = tuple(changes)
        if key not in self._outputs:
            self._outputs = {earlier: kept for earlier, kept in self._outputs.items() if not earlier}
            self._outputs[key] = self._run(changes)
        return self._outputs[key]

    def _run(self, changes: Sequence[BuildChange]) -> Sequence[Arrays]:
        if not changes and self.case.simulator and self.case.outputs is not None:
            return self.case.outputs
        fed, order = self.fed(changes), _output_order(changes)
        outputs, run_order = Spool(), []
        for held_out in self._folds(changes):
            engine = self._engine(changes, held_out)
            for index in self.progress.timed(held_out):
                row = engine(fed[index])
                outputs.append([row[position] for position in order] if order else row)
                run_order.append(index)
        return Mapped(outputs.__getitem__, np.argsort(run_order).tolist())

    def fed(self, changes: Sequence[BuildChange]) -> Sequence[Arrays]:
        """Return what the application would pass with these changes, which apply in their order."""
        if any(change.replaces_feed for change in changes):
            return Mapped(self.model.right_feed, self.case.inputs)
        if not any(change.feed for change in changes):
            return self.case.fed
        return Mapped(partial(edited_feed, self.model.ports, changes), self.case.fed)

    def model_with(self, changes: Sequence[BuildChange]) -> RknnModel:
        """Return the model with the mean and std that ship, unless a change corrects those."""
        is_corrected = any(change.corrects_settings for change in changes)
        return self.model if is_corrected else self.case.shipped or self.model

    def build(self, changes: Sequence[BuildChange], held_out: Sequence[int] | None = None) -> RknnBuild:
        """Return the build with these changes. Calibration gains the samples that are not ``held_out``."""
        model = self.model_with(changes)
        build = model.build.model_copy(deep=True)
        build.fp16_tensors = [*build.fp16_tensors, *(name for change in changes for name in change.fp16_tensors)]
        if IN_FP16 in changes:
            build.build, build.calibration = {'do_quantization': False}, []
        if (build.fp16_tensors or not build.quantises or ON_CONTROL_CHIP in changes) and self.refuses_fp16:
            chip, build.config['target_platform'] = build.config['target_platform'], CONTROL_PLATFORM
            self.note(f'{chip} cannot run fp16, so the experiments that need it were built for {CONTROL_PLATFORM}.')
        self._recalibrate(build, model, changes, held_out)
        return build

    def _recalibrate(
        self, build: RknnBuild, model: RknnModel, changes: Sequence[BuildChange], held_out: Sequence[int] | None
    ) -> None:
        """Give a build the calibration data with the changes' edits, and the test samples that they add."""
        edits = [change for change in changes if change.calibration]
        if edits and build.quantises:
            build.calibration = self._store((model, *edits), (_edited(row, edits) for row in model.calibration()))
        if held_out is not None and any(change.adds_calibration for change in changes):
            ports, others = self.model.calibration_ports, enumerate(self.case.inputs)
            added = ([*map(_for_calibration, ports, inputs)] for index, inputs in others if index not in held_out)
            build.calibration = [*build.calibration, *self._store(tuple(held_out), added)]

    @property
    def refuses_fp16(self) -> bool:
        return not self.model.build.allows_fp16

    def seen_calibration(self, build: RknnBuild) -> Iterator[Arrays]:
        """Yield a build's calibration samples as the graph sees them."""
        ports = read_ports(self.model.onnx, build.model_copy(update={'inference': {}}))
        shapes = [port.shape for port in self.model.ports]
        for row in self.model.calibration(build):
            yield [port.normalise(resampled(raw, shape)) for port, raw, shape in zip(ports, row, shapes)]

    def _folds(self, changes: Sequence[BuildChange]) -> list[range]:
        count = 2 if any(change.adds_calibration for change in changes) else 1
        return [range(start, len(self.case.inputs), count) for start in range(count)]

    def _engine(self, changes: Sequence[BuildChange], held_out: Sequence[int]) -> Engine:
        build, hosted, model = self.build(changes, held_out), host_nodes(changes), self.model_with(changes)
        if build == self.model_with([]).build and not hosted and (shipped := self.case.simulator):
            return lambda fed: model.infer(shipped, fed)
        if self._live is None or self._live[0] != (build, hosted):
            if hosted:
                exact = [name for change in changes for name in change.exact_tensors]
                split = SplitModel(self.free_worker(), self.graph, hosted, build, self.seen_calibration(build), exact)
                self._live = (build, hosted), lambda fed: split(model.seen(fed))
            else:
                simulator = Simulator(self.free_worker(), build)
                self._usual_seconds = self._usual_seconds or simulator.build_seconds
                self._live = (build, hosted), lambda fed: model.infer(simulator, fed)
        return self._live[1]

    def _store(self, key: object, rows: Iterable[Arrays]) -> list[list[Path]]:
        if key not in self._rows:
            self._rows[key] = [[self._save(array) for array in row] for row in rows]
        return self._rows[key]

    def _save(self, array: np.ndarray) -> Path:
        array = np.ascontiguousarray(array)
        digest = hashlib.sha256(repr(array.shape).encode() + array.tobytes()).hexdigest()[:16]
        file = self.scratch / 'calibration' / f'{digest}.npy'
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, array)
        return file


def host_nodes(changes: Iterable[BuildChange]) -> set[str]:
    return {key for change in changes for key in change.host_nodes}


def _for_calibration(port: Port, array: np.ndarray) -> np.ndarray:
    return resampled(port.denormalise(array), port.shape)


def _output_order(changes: Iterable[BuildChange]) -> Sequence[int]:
    return next((change.output_order for change in changes if change.output_order), ())


def _edited(row: Arrays, changes: Iterable[BuildChange]) -> Arrays:
    for change in changes:
        row = change.calibration(row) if change.calibration else row
    return row
