"""Check an ONNX model on RKNN with the user's own toolkit settings. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError, RunnerError, ToolkitError, describe
from mmdeploy_parity.files import absolute
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.results.tensors import TensorSummary
from mmdeploy_parity.runners.onnx import OnnxEngine, graph_inputs, load_graph
from mmdeploy_parity.runtimes.rknn.explain.contract import input_contract
from mmdeploy_parity.runtimes.rknn.toolkit import board
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME, Simulator, check_config
from mmdeploy_parity.samples.arrays import find_samples, is_array_file
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.stages.tensor_judge import Outputs, RknnRun, TensorJudge
from mmdeploy_parity.stages.tensor_samples import check_fed, check_inputs, read_sample


@dataclass(frozen=True)
class TensorSamples:
    """For each sample: its name, what the ONNX model takes, and what the application feeds if that is known."""

    names: Sequence[str]
    inputs: Outputs
    fed: Outputs | None = None
    takes_bgr: bool | None = None


@dataclass(frozen=True)
class Board:
    """The folder in which to write a bundle for a board, and the folder with the outputs that one recorded."""

    bundle: Path | None = None
    recorded: Path | None = None


def load_model(run: Run, onnx_file: Path, rknn: str | Path | Mapping[str, Any]) -> RknnModel:
    """Read and check the model, its settings and its calibration data."""
    model = RknnModel(read_build(rknn, onnx_file))
    for _ in model.calibration():
        pass
    run.depend_on('ONNX model', onnx_file)
    run.depend_on('RKNN settings', None if isinstance(rknn, Mapping) else rknn)
    graph = load_graph(onnx_file, weights=False)
    for kind, ours, theirs in (
        ('inputs', model.input_names, [value.name for value in graph_inputs(graph)]),
        ('outputs', model.output_names, [value.name for value in graph.graph.output]),
    ):
        if ours != theirs and sorted(ours) == sorted(theirs):
            run.notice(f"load_onnx.{kind} sets the order {ours}, not the file's {theirs}. They were paired by name.")
    return model


def load_samples(run: Run, model: RknnModel, inputs: Sequence[str | Path], fed: Sequence[str | Path]) -> TensorSamples:
    samples = find_samples(inputs, model.input_names)
    arrays = [check_inputs(one.name, read_sample(one, model.calibration_ports), model.ports) for one in samples]
    are_images = [not is_array_file(file) for sample in samples for file in sample.files]
    if any(are_images):
        run.notice(
            "Images are read as RGB, stretched to the input's size and normalised by mean_values and std_values."
        )
    given = [read_sample(sample, model.ports, fed=True) for sample in find_samples(fed, model.input_names)]
    # Nothing but the way they are read says that the model takes RGB, so only then is it known.
    return TensorSamples([one.name for one in samples], arrays, given or None, False if all(are_images) else None)


def check_rknn(
    run: Run,
    settings: ParitySettings,
    model: RknnModel,
    samples: TensorSamples,
    hardware: Board,
    reference: Outputs | None = None,
    modules: Collection[str] = (),
    shipped: Path | None = None,
) -> tuple[TensorJudge, RknnRun] | None:
    """Build, simulate and judge a model, and then what a board recorded. Return what a repair needs, if it ran.

    Args:
        reference: PyTorch's outputs. Without them, the ONNX model is the reference.
        modules: The PyTorch model's module paths.
        shipped: Where the ``.rknn`` file goes. By default into the stored run.
    """
    shipped = shipped or run.folder.path / 'run' / 'model.rknn'
    if samples.fed is not None:
        check_fed(samples.names, samples.fed, model, run)
    if hardware.bundle:
        board.check_bundle_folder(hardware.bundle)
    fed = samples.fed or list(map(model.right_feed, samples.inputs))
    engine = _open_onnx(model)
    onnx_outputs = [engine(inputs) for inputs in run.terminal.track(samples.inputs, 'Running the ONNX model')]
    recorded = hardware.recorded and board.read_recording(hardware.recorded, fed, onnx_outputs, model.output_names)
    run.expect(['onnx2rknn', 'to_backend'] if recorded else ['onnx2rknn'])
    judge = TensorJudge(run, settings, samples.names, model.output_names, reference or onnx_outputs)
    with Worker(settings.rknn_python) as worker:
        check_config(worker, model.build.config, quantises=model.build.quantises)
        try:
            with run.terminal.step(f'Building the RKNN model ({model.build.precision})'):
                simulator = Simulator(worker, model.build)
                simulator.export(shipped)
            outputs = [model.infer(simulator, arrays) for arrays in run.terminal.track(fed, 'Running the simulator')]
        except ToolkitError as error:
            run.finish('onnx2rknn', [_crashed(model, run.explain_error(error))])
            if recorded:
                run.finish('to_backend', [judge.stage('to_backend', board.RUNTIME, model.build.precision, recorded)])
            return None
        size = shipped.stat().st_size
        rknn = RknnRun(model, simulator, samples.inputs, onnx_outputs, fed, outputs, samples.takes_bgr, modules, size)
        judge = judge.for_build(rknn)
        result = judge.rknn_stage('onnx2rknn', rknn)
    result.model_files = [str(shipped)]
    result.attachments += input_contract(model, samples.inputs, takes_bgr=samples.takes_bgr)
    if samples.fed is None:
        result.notes.append('The feed was derived from the settings. Give --fed to check what the application passes.')
    if hardware.bundle:
        board.write_bundle(hardware.bundle, shipped, model, samples.names, fed)
        result.attachments.append(bundle_attachment(hardware.bundle))
    elif result.verdict == 'pass' and not recorded:
        result.notes.append('The simulator does not clear a board. --bundle writes what it takes to check one.')
    run.finish('onnx2rknn', [result])
    if recorded:
        run.finish('to_backend', [judge.recorded_stage(recorded, rknn, result)])
    return judge, rknn


def bundle_attachment(folder: Path) -> Attachment:
    steps = f'Copy {absolute(folder)} to the board, and run run_on_board.py there.'
    return Attachment(title='Board bundle', text=f'{steps}\nBring its folder "outputs" back as the recorded outputs.')


def _open_onnx(model: RknnModel) -> OnnxEngine:
    try:
        return OnnxEngine(model.onnx)
    except RunnerError as error:
        raise InputError(f'{model.build.onnx_file} cannot serve as the reference. {describe(error)}') from error


def _crashed(model: RknnModel, message: str) -> StageResult:
    return StageResult(
        type='TensorParity',
        after='onnx2rknn',
        runtime=RUNTIME,
        precision=model.build.precision,
        verdict='inconclusive',
        reason=message,
        error=message,
        summary=TensorSummary(),
    )
