"""Check an ONNX model on RKNN with the user's own toolkit settings. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.repair.loop import Repairing, mention_earlier_repair
from mmdeploy_parity.drivers.repair.settings import SettingsConversion, written_names
from mmdeploy_parity.drivers.simulate import Board, load_build, simulate, with_raw_pixels_assumed
from mmdeploy_parity.drivers.tensor_samples import FileSamples
from mmdeploy_parity.errors import InputError, RunnerError, describe
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.runtimes.rknn.simulated import Calling
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.tasks.meaning import Meaning
from mmdeploy_parity.tasks.tensors import OnnxTask


def check_tensors(
    run: Run,
    settings: ParitySettings,
    onnx_file: Path,
    rknn: str | Path,
    *,
    inputs: Sequence[str],
    fed: Sequence[str],
    meaning: Meaning,
    board: Board,
    budget: Budget | None,
) -> None:
    """Check, and repair if there is a budget for that."""
    run.depend_on('ONNX model', onnx_file)
    built = load_build(run, onnx_file, rknn)
    samples = FileSamples(run, built, inputs, fed)
    repairing = Repairing(run, run.folder.path, budget, written_names(onnx_file.name)) if budget else None
    if not repairing:
        mention_earlier_repair(run, run.folder.path)
    try:
        engine = OnnxEngine(built.whole)
    except RunnerError as error:
        raise InputError(f'{onnx_file} cannot serve as the reference. {describe(error)}') from error
    source = OnnxModel([onnx_file], graph=built.whole)
    checker = Checker(OnnxTask(source, engine, meaning, takes_bgr=samples.takes_bgr), samples.samples, run, settings)
    calling = Calling(samples.fed if fed else None, host_may_normalise=bool(fed), doubts=samples.doubts)
    simulation = simulate(checker, with_raw_pixels_assumed(checker, built), source, calling, board)
    if repairing:
        repairing.repair(SettingsConversion(simulation))
