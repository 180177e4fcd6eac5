"""Check an ONNX model on RKNN, and the programs around it. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.plain.model import open_plain_model
from mmdeploy_parity.drivers.plain.options import PlainOptions
from mmdeploy_parity.drivers.plain.programs import ProgramStages
from mmdeploy_parity.drivers.repair.loop import Repairing, mention_earlier_repair
from mmdeploy_parity.drivers.repair.settings import SettingsConversion, written_names
from mmdeploy_parity.drivers.simulate import Board, run_later_stages, simulate, with_raw_pixels_assumed
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.runtimes.rknn.simulated import Calling
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.tasks.tensors import OnnxTask


def check_tensors(
    run: Run,
    settings: ParitySettings,
    onnx_file: Path,
    rknn: str | Path | None,
    *,
    inputs: Sequence[str],
    fed: Sequence[str],
    options: PlainOptions,
    board: Board,
    budget: Budget | None,
) -> None:
    """Check, and repair if there is a budget for that. Without ``rknn``, only the programs are judged."""
    run.depend_on('ONNX model', onnx_file)
    plain = open_plain_model(run, onnx_file, rknn, options, settings, inputs, fed)
    programs, files = ProgramStages(run, settings, plain, may_change_nms=options.nms_iou is None), plain.files
    repairing = Repairing(run, run.folder.path, budget, written_names(onnx_file.name)) if budget else None
    if not repairing:
        mention_earlier_repair(run, run.folder.path)
    source = OnnxModel([onnx_file], graph=plain.built.whole)
    task = OnnxTask(source, plain.engine, plain.meaning, takes_bgr=files.takes_bgr)
    checker = Checker(task, files.samples, run, settings)
    if rknn is None:
        run.expect(['to_backend'])
        run_later_stages(programs.stages, checker, source)
        programs.hand_out_for(source, checker)
        return
    calling = Calling(files.fed if fed else None, bool(fed) or plain.host_normalises, files.doubts)
    built = with_raw_pixels_assumed(checker, plain.built)
    simulation = simulate(checker, built, source, calling, board, later=programs.stages)
    if repairing:
        repairing.repair(SettingsConversion(simulation))
