"""Check a plain PyTorch module, its ONNX export and its RKNN build in one run. Needs no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.every_shape import at_every_shape, shapes_of
from mmdeploy_parity.drivers.handout import hand_out
from mmdeploy_parity.drivers.module_samples import ModuleSamples, require_shapes
from mmdeploy_parity.drivers.plain.model import PlainModel, RknnSettings, meaning_of, open_plain_model, require_labels
from mmdeploy_parity.drivers.plain.options import PlainOptions
from mmdeploy_parity.drivers.plain.programs import ProgramStages
from mmdeploy_parity.drivers.plain.yolo import read_metadata
from mmdeploy_parity.drivers.simulate import (
    Board,
    Feed,
    LaterStage,
    Simulation,
    judge_model,
    load_build,
    run_later_stages,
    simulate,
    with_raw_pixels_assumed,
)
from mmdeploy_parity.drivers.tensor_samples import check_fed, check_inputs
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.recalibration import MOST_CALIBRATION_SAMPLES
from mmdeploy_parity.graph.quantised import QuantisedGraph
from mmdeploy_parity.models.module import Exporter, export_module
from mmdeploy_parity.models.onnx import OnnxEngine, load_graph
from mmdeploy_parity.runtimes.onnx_call import FedOnnxModel
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.runtimes.rknn.simulated import Calling
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.settings import ParitySettings, Step
from mmdeploy_parity.store.owner import OwnedFolder
from mmdeploy_parity.tasks.meaning import Meaning
from mmdeploy_parity.tasks.module import ModuleTask
from mmdeploy_parity.tasks.module_stream import ModuleStream

OWN_EXPORT = 'run/model.onnx'
_FLOAT_EXPORT = 'run/repaired_float.onnx'


@dataclass
class ModuleCheck:
    """The arguments of `mmdeploy_parity.api.check_module` that say what to check.

    Attributes:
        pictures: The image files, folders or COCO file that take the place of ``samples``. Those then serve the export.
        fitted: The names of the samples that a repair has calibrated on.
    """

    stream: ModuleStream
    samples: ModuleSamples
    pictures: Sequence[str | Path]
    onnx_file: Path | None
    rknn: RknnSettings
    board: Board
    settings: ParitySettings
    options: PlainOptions
    meaning: Meaning = field(default_factory=Meaning)
    plain: PlainModel | None = None
    is_described: bool = False
    fitted: Sequence[str] = ()

    def check(self, run: Run) -> Simulation | None:
        """Check the user's export, or else a new one."""
        has_program = self.settings.app or self.settings.results or (self.samples.has_fed and not self.rknn)
        later: list[Step] = ['onnx2rknn'] * bool(self.rknn) + ['to_backend'] * bool(has_program)  # type: ignore[assignment]
        run.expect(['torch2onnx', *later])
        if not self.options.is_built_in:
            self.meaning = Meaning(self.options.task, self.options.decode)
        file = self.onnx_file or self._export(run, run.files, OWN_EXPORT)
        return self._check_file(run, file, programs=self._describe(run, file))

    def _describe(self, run: Run, file: Path) -> Sequence[LaterStage]:
        """Settle the samples and what the outputs mean, and return the stages of the user's programs."""
        self.is_described = True
        if self.pictures:
            self.plain = open_plain_model(run, file, self.rknn, self.options, self.settings, self.pictures)
            self.samples.samples, self.meaning = self.plain.files.samples, self.plain.meaning
            return ProgramStages(run, self.settings, self.plain, may_change_nms=self.options.nms_iou is None).stages
        if self.settings.app or self.settings.results:
            raise InputError('app and results need images. Give their paths, their folder or a COCO file as samples.')
        if self.options.is_built_in:
            metadata = read_metadata(load_graph(file, weights=False))
            self.meaning = meaning_of(run, self.options, OnnxEngine(file), self.samples.samples, metadata)
        self.meaning.score_threshold = self.settings.score_threshold
        require_labels(self.settings, self.meaning)
        return []

    def check_fresh_export(self, run: Run, folder: OwnedFolder, name: str, exporter: Exporter) -> Simulation | None:
        """Export again, in the form of the user's file, and check that. No board has recorded its outputs."""
        shipped = folder, f'{Path(name).stem}.rknn'
        file = self._export(run, folder, name, exporter)
        if not self.is_described:  # The first export has crashed.
            self._describe(run, file)
        return replace(self, board=Board())._check_file(run, file, shipped)

    def check_recalibrated(self, run: Run, folder: OwnedFolder, file: Path) -> Simulation | None:
        """Export again, quantise that as ``file`` was on every other sample, and check it on the rest."""
        calibration = run.usable(self.samples.samples)[::2][:MOST_CALIBRATION_SAMPLES]
        exported = self._export(run, run.files, _FLOAT_EXPORT)
        with run.terminal.step('Quantising the model'), folder.writing(file.name) as target:
            QuantisedGraph(load_graph(file)).quantiser.quantise(exported, target, (one.inputs() for one in calibration))
        fitted = replace(self, board=Board(), fitted=[sample.name for sample in calibration])
        return fitted._check_file(run, folder.path / file.name, (folder, f'{file.stem}.rknn'))

    def _export(self, run: Run, folder: OwnedFolder, name: str, exporter: Exporter | None = None) -> Path:
        first = run.usable(self.samples.samples)[0]
        count = len(ModuleTask(self.stream, self.meaning).reference_outputs(first))
        like = load_graph(self.onnx_file, weights=False) if self.onnx_file else None
        with run.terminal.step('Exporting the model'), folder.writing(name) as partial:
            export_module(self.stream.module, first.inputs(), self.samples.input_names, count, partial, like, exporter)
        return folder.path / name

    def _load_build(self, run: Run, file: Path) -> RknnModel | None:
        if not self.rknn:
            return None
        built = load_build(run, file, self.rknn, self.options.model_input)
        if self.plain is None:
            return built
        return RknnModel(built.build.model_copy(update={'model_input': self.plain.built.build.model_input}))

    def _check_file(
        self, run: Run, file: Path, shipped: tuple[OwnedFolder, str] | None = None, programs: Sequence[LaterStage] = ()
    ) -> Simulation | None:
        run.depend_on('ONNX model', file, is_input=file == self.onnx_file)
        built = self._load_build(run, file)
        engine, names = OnnxEngine(file), self.samples.input_names
        inputs = [meta.name for meta in engine.inputs]
        positions, is_fresh = _positions(inputs, names), not self.onnx_file
        task = ModuleTask(self.stream, self.meaning, positions, names=names, is_fresh=is_fresh, may_branch=not built)
        self.stream.include(self.samples.samples)
        for sample in run.usable(self.samples.samples):
            require_shapes(sample, task, engine)
        checker = Checker(task, self.samples.samples, run, self.settings, fitted=self.fitted)
        exported = OnnxModel([file])
        judge_model(checker, exported, 'torch2onnx', [] if built else [partial(hand_out, run, shipped and shipped[0])])
        if built is None:
            self._check_call(checker, exported, inputs)
            run_later_stages(programs, checker, exported)
            return None
        is_part = (built.input_names, built.output_names) != (inputs, engine.output_names)
        if is_part or built.is_prequantised or built.build.config.get('dynamic_input'):
            checker, exported = self._checker_for_build(run, built, engine), OnnxModel([file], graph=built.onnx)
        calling, built = self._calling(checker, built), with_raw_pixels_assumed(checker, built)
        return simulate(checker, built, exported, calling, self.board, shipped, later=programs)

    def _calling(self, checker: Checker, built: RknnModel) -> Calling:
        """Return how the build is called, once its inputs are seen to fit."""
        fed = self._fed(checker, built)
        for sample in checker.samples:
            check_inputs(sample.name, checker.task.feed(sample), built.ports)
            if fed:
                check_fed(sample.name, fed(sample), built, checker.run)
        return Calling(fed, host_may_normalise=fed is not None or bool(self.plain and self.plain.host_normalises))

    def _check_call(self, checker: Checker, exported: OnnxModel, inputs: Sequence[str]) -> None:
        """Check the export on what the user's program feeds to ONNX Runtime, if that is known."""
        fed = self.samples.fed(inputs)
        if fed is None:
            return
        called = FedOnnxModel(exported, fed, self.settings.accept)
        for sample in checker.samples:
            called.require_callable(checker.task, sample)
        judge_model(checker, called, 'to_backend')

    def _fed(self, checker: Checker, built: RknnModel) -> Feed | None:
        given, own = self.samples.fed(built.input_names), set(self.samples.samples)
        if given is None:
            return None
        # The program has fed nothing for a sample that was resized here.
        return lambda sample: given(sample) if sample in own else built.right_feed(checker.task.feed(sample))

    def _checker_for_build(self, run: Run, built: RknnModel, whole: OnnxEngine) -> Checker:
        """Return the checker for a build that has other inputs, outputs or shapes than the file's own stage."""
        names, samples = self.samples.input_names, self.samples.samples
        if not {*built.input_names} <= {*names} or not {*built.output_names} <= {*whole.output_names}:
            raise InputError('load_onnx cuts the model at inner tensors. Use the tensors command for such a part.')
        positions = _positions(built.input_names, names)
        if built.build.config.get('dynamic_input'):
            first = shapes_of(samples[0].inputs())
            listed = [tuple({**dict(enumerate(first)), **dict(zip(positions, row))}.values()) for row in built.shapes]
            samples = at_every_shape(samples, listed, run)
        task = ModuleTask(self.stream, self.meaning, positions, _positions(built.output_names, whole.output_names))
        return Checker(task, samples, run, self.settings, fitted=self.fitted)


def _positions(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    return [list(names).index(name) for name in wanted]
