"""Build a model with the user's own toolkit settings, and check it in the simulator and on what a board recorded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.conclude import without_outputs
from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence
from mmdeploy_parity.check.pipeline import check_model
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.handout import hand_out
from mmdeploy_parity.errors import InputError, ToolkitError
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.onnx import OnnxEngine, graph_inputs, load_graph, opset_of
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.results.tensors import TensorSummary
from mmdeploy_parity.runtimes.recorded import UNTIED, RecordedModel, Recording
from mmdeploy_parity.runtimes.rknn.bundle import Bundle
from mmdeploy_parity.runtimes.rknn.explain.normalisation import are_impossible_pixels, are_pixels
from mmdeploy_parity.runtimes.rknn.opset import name_opset
from mmdeploy_parity.runtimes.rknn.record import save_owned_record
from mmdeploy_parity.runtimes.rknn.simulated import Calling, SimulatedModel
from mmdeploy_parity.runtimes.rknn.toolkit.client import OpsetError, RuleError, Worker
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME, Simulator, check_config
from mmdeploy_parity.settings import Step
from mmdeploy_parity.store.owner import OwnedFolder
from mmdeploy_parity.store.spool import Mapped

STAGE_TYPE = 'TensorParity'

Feed = Callable[[Any], Arrays]
# Judges something that is built on a model, while that model can still be run.
LaterStage = Callable[[Checker, ConvertedModel], object]


@dataclass(frozen=True)
class Board:
    """The folder in which to write a bundle for a board, and the folder with the outputs that one recorded."""

    bundle: Path | None = None
    recorded: Path | None = None

    def require_suitable(self, built: RknnModel) -> None:
        if built.build.batch_size > 1 and (self.bundle or self.recorded):
            raise InputError('A bundle runs one sample at a time. Remove build.rknn_batch_size to check a board.')
        if built.build.host_tail and self.recorded:
            raise InputError('A board records the heads. Remove hybrid.host_tail, and judge those with no --task.')


@dataclass(frozen=True)
class Built:
    """A build that a user's script has made already.

    Attributes:
        simulator: None if the toolkit has raised ``crash``.
        file: Where the script has saved it, or has loaded it from.
        rebuilt: Whether it was made from the record of that file.
    """

    simulator: Simulator | None
    file: Path | None
    crash: ToolkitError | None = None
    rebuilt: bool = False


@dataclass(frozen=True)
class Simulation:
    """A build that has been checked, as a repair needs it.

    Attributes:
        source: The ONNX model that it was compared with.
        evidence: None if the toolkit crashed.
        file_bytes: The size of its ``.rknn`` file.
        crash: What the toolkit raised.
    """

    checker: Checker
    built: RknnModel
    source: ConvertedModel
    calling: Calling
    result: StageResult
    evidence: Evidence | None = None
    file_bytes: int = 0
    crash: ToolkitError | None = None


def load_build(
    run: Run, onnx_file: Path, rknn: str | Path | Mapping[str, Any], model_input: Mapping[str, Any] | None = None
) -> RknnModel:
    """Read and check the model, its settings and its calibration data. ``model_input`` overrides the settings'."""
    build = read_build(rknn, onnx_file, run.files.inputs)
    build.model_input = build.model_input.overridden(model_input or {})
    model = RknnModel(build)
    for _ in model.calibration():
        pass
    run.depend_on('RKNN settings', None if isinstance(rknn, Mapping) else rknn)
    graph = load_graph(onnx_file, weights=False)
    for kind, ours, theirs in (
        ('inputs', model.input_names, [value.name for value in graph_inputs(graph)]),
        ('outputs', model.output_names, [value.name for value in graph.graph.output]),
    ):
        if ours != theirs and sorted(ours) == sorted(theirs):
            run.notice(f"load_onnx.{kind} sets the order {ours}, not the file's {theirs}. They were paired by name.")
    return model


def with_raw_pixels_assumed(checker: Checker, built: RknnModel) -> RknnModel:
    """Return the build of a model that takes plain pixels, if the samples are those and the settings deny it.

    To undo such settings, the feed would have to hold pixels that no image has.
    """
    stated, inputs = built.build.model_input, Mapped(checker.task.feed, checker.samples)
    images = [(slot, port) for slot, port in enumerate(built.ports) if port.is_image]
    if stated.states_normalisation or not all(are_pixels(row[slot] for row in inputs) for slot, _ in images):
        return built
    normalising = [(slot, port) for slot, port in images if port.normalises]
    if not any(are_impossible_pixels(port.denormalise(row[slot]) for row in inputs) for slot, port in normalising):
        return built
    checker.run.notice(
        'The samples are plain pixels, which mean_values and std_values would change. So the model is taken to have '
        'a mean of 0 and a std of 1. If that is wrong, state its own as model_input in the settings.'
    )
    assumed = ModelInput(**stated.model_dump(exclude_unset=True, exclude_none=True), mean=[0], std=[1])
    return RknnModel(built.build.model_copy(update={'model_input': assumed}))


def judge_model(
    checker: Checker,
    model: ConvertedModel,
    after: Step,
    finishing: Sequence[Callable[[StageResult, Evidence], None]] = (),
    *,
    notes: Sequence[str] = (),
    score_threshold: float | None = None,
) -> tuple[StageResult, Evidence]:
    """Run one stage. Each of ``finishing`` may add to its result."""
    comparator, blank = checker.task.comparator(model, None, score_threshold), model.blank_result(STAGE_TYPE, after)
    blank.notes, blank.max_map_drop = list(notes), checker.settings.max_map_drop
    result, evidence = check_model(checker, model, blank, comparator)
    for finish in finishing:
        finish(result, evidence)
    checker.run.finish(result)
    return result, evidence


def simulate(
    checker: Checker,
    built: RknnModel,
    source: ConvertedModel,
    calling: Calling,
    board: Board,
    shipped: tuple[OwnedFolder, str] | None = None,
    *,
    later: Sequence[LaterStage] = (),
    made: Built | None = None,
) -> Simulation:
    """Build, simulate and judge a model, and then what a board recorded and the later stages.

    Args:
        shipped: The folder and the name of the ``.rknn`` file. By default it goes into the stored run.
        made: The build, if it exists already.
    """
    run, settings = checker.run, checker.settings
    folder, name = shipped or (run.files, 'run/model.rknn')
    board.require_suitable(built)
    # A user whose own script feeds the model needs no infer.py.
    finishing = [] if calling.has_judged_feed else [partial(hand_out, run, shipped and folder)]
    if board.bundle:
        finishing.append(partial(_write, Bundle(board.bundle, run.files.inputs), checker))
    if board.recorded:
        later = [partial(_judge_recording, _read_recording(checker, built, calling, board.recorded), built), *later]
    run.expect(['onnx2rknn', 'to_backend'] if later else ['onnx2rknn'])
    with ExitStack() as stack:
        if made is None:
            worker = stack.enter_context(Worker(settings.rknn_python))
            check_config(worker, built.build.config, quantises=built.build.quantises or built.is_prequantised)
        try:
            simulator = _live(made) if made else _build(run, worker, built)
            file = (made and made.file) or _save(simulator, folder, name)
            model = SimulatedModel(built, simulator, [file], source, settings, calling)
            model.rebuilt = bool(made and made.rebuilt)
            result, evidence = judge_model(checker, model, 'onnx2rknn', finishing)
        except ToolkitError as error:
            result = _crashed(run, built, error)
            run.finish(result)
            run_later_stages(later, checker, ConvertedModel(RUNTIME, built.precision, [], source))
            return Simulation(checker, built, source, calling, result, crash=error)
        run_later_stages(later, checker, copy(model))  # They run it on other inputs, and it keeps its outputs.
    return Simulation(checker, built, source, calling, result, evidence, model.files[0].stat().st_size)


def run_later_stages(stages: Sequence[LaterStage], checker: Checker, model: ConvertedModel) -> None:
    checker.run.begin_stages('to_backend' for _ in stages)
    for stage in stages:
        stage(checker, model)


def _judge_recording(recording: Recording, built: RknnModel, checker: Checker, model: ConvertedModel) -> None:
    parent = model if model.files else model.source  # The toolkit may have built nothing.
    judge_model(checker, RecordedModel(recording, built.precision, parent or model), 'to_backend')


def _live(made: Built) -> Simulator:
    if made.simulator is None:
        raise made.crash or ToolkitError('The toolkit has built nothing.')
    return made.simulator


def _save(simulator: Simulator, folder: OwnedFolder, name: str) -> Path:
    with folder.writing(name) as file:
        simulator.export(file)
    save_owned_record(folder, name, simulator.build, simulator.plan)
    return folder.path / name


def _build(run: Run, worker: Worker, built: RknnModel) -> Simulator:
    with run.terminal.step(f'Building the {"repaired " if run.prefix else ""}RKNN model ({built.precision})'):
        return Simulator(worker, built.build)


def _write(bundle: Bundle, checker: Checker, result: StageResult, evidence: Evidence) -> None:
    model = evidence.converted.model
    assert isinstance(model, SimulatedModel)
    fed = Mapped(partial(model.feed, checker.task), checker.samples)
    names = [sample.name for sample in checker.samples]
    result.attachments.append(bundle.write(model.files[0], model.built, names, fed))


def _read_recording(checker: Checker, built: RknnModel, calling: Calling, folder: Path) -> Recording:
    engine = OnnxEngine(built.onnx)
    feed = calling.fed or (lambda sample: calling.right_feed(built, checker.task.feed(sample)))

    def like(sample: Any) -> Arrays:
        return engine(checker.task.feed(sample))

    recording = Recording(folder, built.digest(), checker.samples, feed, like, built.output_names)
    if not recording.is_tied:
        checker.run.notice(UNTIED)
    return recording


def _crashed(run: Run, built: RknnModel, error: ToolkitError) -> StageResult:
    blank = ConvertedModel(RUNTIME, built.precision, []).blank_result(STAGE_TYPE, 'onnx2rknn')
    blank.summary = TensorSummary()
    result = without_outputs(blank, run.explain_error(error), crashed=True)
    remedy = None
    if isinstance(error, OpsetError):
        result.causes = [name_opset(opset_of(built.onnx), error.highest)]
        remedy = f'--fix lowers the opset to {error.highest}, and shows that the outputs stay the same.'
    elif isinstance(error, RuleError):
        remedy = f'--fix builds it again with disable_rules={error.rules}.'
    if remedy and not run.will_repair:
        result.notes.append(remedy)
    return result
