"""Run an application or the SDK for a segmentor, a pose estimator or a classifier."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.errors import MalformedOutputError
from mmdeploy_parity.models.codebase import Codebase
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs import application
from mmdeploy_parity.programs.called import CalledModel
from mmdeploy_parity.programs.process import EarlyCall, ProgramProcess
from mmdeploy_parity.programs.sdk import model as sdk
from mmdeploy_parity.samples.images import ImageSample


def application_model(
    process: ProgramProcess, codebase: Codebase, first: ImageSample, shipped: ConvertedModel
) -> CalledModel:
    """Its first call shows which model it loads, and so which precision it is held to."""
    ask = EarlyCall(lambda sample: process.call_for_arrays(sample.path, *_box_of(codebase, sample)), first)
    files = ask.answer[1] if ask.answer else []
    file = next(filter(None, files), None)
    loaded = application.model_with_file(shipped, file) if file else None
    gaps = application.not_checked(process.entry, file, is_known=loaded is not None)
    gaps += codebase.not_compared(ask.answer[0]) if ask.answer else []

    def call(sample: ImageSample) -> Arrays:
        return _read(ask(sample)[0], process, codebase, sample)

    return CalledModel(application.RUNTIME, loaded or shipped, call, gaps)


def sdk_model(process: ProgramProcess, codebase: Codebase, folder: Path, shipped: ConvertedModel) -> CalledModel:
    def call(sample: ImageSample) -> Arrays:
        result = process.call_for_arrays(sample.path, str(folder), *_box_of(codebase, sample))[0]
        return _read(result, process, codebase, sample)

    return CalledModel(sdk.RUNTIME, shipped, call, [sdk.OTHER_BUILDS])


def _box_of(codebase: Codebase, sample: ImageSample) -> Sequence[Any]:
    return [codebase.boxes[sample.name]] if sample.name in codebase.boxes else []


def _read(result: Mapping[str, np.ndarray], process: ProgramProcess, codebase: Codebase, sample: ImageSample) -> Arrays:
    try:
        return codebase.read_program(result, sample)
    except ValueError as error:
        raise MalformedOutputError(f'{process.entry} must return {codebase.result_form}, but {error}.') from error
