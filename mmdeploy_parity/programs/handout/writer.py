"""Run ``infer.py`` as an application, and hand it over only if it gives the right results."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError, ParityError, RunnerError, log_error
from mmdeploy_parity.files import write_text
from mmdeploy_parity.programs.handout.script import Script
from mmdeploy_parity.programs.process import Entry, ProgramProcess, ProgramStoppedError, StandIn
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.store.cache import Receipt
from mmdeploy_parity.store.owner import OwnedFolder

SCRIPT = 'infer.py'
IMAGES_CHECKED = 8

# Calls the script's function on an image, with the arguments that come before the model and those after it.
Call = Callable[[ImageSample, Sequence[Any], Sequence[Any]], Mapping[str, np.ndarray]]
# Says what the script has agreed with, or raises `WithheldError`.
Check = Callable[[Call], str]

_SECONDS = 600
# What the script imports, if the build ends at the model's heads.
_JOINING_FILES = ('decode.py', 'tail.onnx')


class WithheldError(ParityError):
    """Says why there is no script."""


def withheld(error: Exception) -> Attachment:
    reason = str(error) if isinstance(error, WithheldError) else f'there is no NumPy code here for {error}.'
    return Attachment(title=SCRIPT, text=f'Not written: {reason}')


def hand_over(
    script: Script,
    check: Check,
    run: Run,
    beside: OwnedFolder | None = None,
    receipt_for: Callable[[str], Receipt] = lambda source: Receipt(None),
    *,
    stand_in: StandIn | None = None,
) -> Attachment:
    """Check a script and write it, and return what the user should know about it. Raises `WithheldError`.

    Args:
        beside: The folder of the model. If that cannot take the script, the report's folder does.
        receipt_for: Gives the record by which the same check of the same source is spared.
        stand_in: Serves the board's runtime, for an RKNN model.
    """
    folder = beside if beside and _can_hold(beside, script) else run.files
    if not _can_hold(folder, script):
        raise WithheldError(f'{folder.path / SCRIPT} is yours, or has been changed. Move it to get a new one.')
    source, path = script.source(folder.path), folder.path / SCRIPT
    receipt = receipt_for(source)
    with run.terminal.step(f'Checking {SCRIPT}'):
        sentence = receipt.read() or _run_check(script, source, check, stand_in)
    receipt.write(sentence)
    if path not in folder.inputs:
        folder.write_text(SCRIPT, source)
    lines = [str(path), sentence]
    if beside and folder is not beside:
        lines.append(f'The {SCRIPT} beside the model is yours, or is in use, and was left as it is.')
    if script.interface.is_rknn:
        lines.append("A stand-in read its arrays as the board's runtime does, and answered with the ONNX model.")
    return Attachment(title=SCRIPT, text='\n'.join(lines), path=str(path))


def _can_hold(folder: OwnedFolder, script: Script) -> bool:
    file = folder.path / SCRIPT
    if file in folder.inputs:  # It was given as --app, and can stay if it is what would be written.
        return file.is_file() and file.read_bytes() == script.source(folder.path).encode('utf-8', 'replace')
    try:
        folder.require_free([SCRIPT])
    except InputError:
        return False
    return True


def _run_check(script: Script, source: str, check: Check, stand_in: StandIn | None) -> str:
    with tempfile.TemporaryDirectory(prefix='mmdeploy_parity_') as scratch:
        file = Path(scratch, SCRIPT)
        write_text(file, source)
        for name in _JOINING_FILES if script.interface.joins_heads else ():
            shutil.copy(script.model_file.with_name(name), scratch)
        entry = Entry(file, script.function)
        with ProgramProcess(entry, SCRIPT, _SECONDS, watches=False, stand_in=stand_in) as process:

            def call(sample: ImageSample, before: Sequence[Any], after: Sequence[Any]) -> Mapping[str, np.ndarray]:
                return process.call_for_arrays(sample.path, *before, str(script.model_file), *after)[0]

            try:
                return check(call)
            except (RunnerError, ProgramStoppedError) as error:
                log_error(error)
                raise WithheldError(f'it could not be checked. {error}') from error
