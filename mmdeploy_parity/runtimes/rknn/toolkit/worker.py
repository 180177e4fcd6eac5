"""The only code that touches the RKNN toolkit, which crashes, exits and litters its working directory.

It is started by its path and imports only NumPy and the toolkit, so any interpreter that has them will do. Requests
and replies are JSON lines on standard input and output; arrays travel as files in the working directory. Replies are
marked, since the toolkit's log shares their pipe and so stays in order with them.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import signal
import sys
import traceback
from importlib import metadata
from typing import Any

REPLY_MARK = 'mmdeploy_parity reply: '

_PR_SET_PDEATHSIG = 1


class Toolkit:
    """The calls that the client can make. None of them takes a device, so none can start adb."""

    def __init__(self) -> None:
        from rknn.api import RKNN

        self._create = RKNN
        self._rknn: Any = None

    def configure(self, config: dict, verbose: bool = False) -> str:
        """Begin a build, and return the toolkit's version."""
        self.release()
        self._rknn = self._create(verbose=verbose)
        _require(self._rknn.config(**config), 'config')
        return metadata.version('rknn-toolkit2')

    def release(self) -> None:
        """End the build, which can hold gigabytes."""
        if self._rknn is not None:
            self._rknn.release()
        self._rknn = None
        ctypes.CDLL(None).malloc_trim(0)

    def build(self, model: str, load_onnx: dict, build: dict) -> None:
        _require(self._rknn.load_onnx(model=model, **load_onnx), 'load_onnx')
        _require(self._rknn.build(**build), 'build')

    def calibrate(self, model: str, load_onnx: dict, dataset: str, batch_size: int | None, options: dict) -> None:
        """Take the first step of hybrid quantisation, which writes three files named after the model."""
        _require(self._rknn.load_onnx(model=model, **load_onnx), 'load_onnx')
        status = self._rknn.hybrid_quantization_step1(dataset=dataset, rknn_batch_size=batch_size, **options)
        _require(status, 'hybrid_quantization_step1')

    def build_hybrid(self, stem: str, verbose: bool) -> None:
        self._rknn.release()
        self._rknn = self._create(verbose=verbose)
        status = self._rknn.hybrid_quantization_step2(f'{stem}.model', f'{stem}.data', f'{stem}.quantization.cfg')
        _require(status, 'hybrid_quantization_step2')

    def export(self, path: str) -> None:
        _require(self._rknn.export_rknn(path), 'export_rknn')

    def analyse_accuracy(self, inputs: list[str], output_dir: str) -> None:
        _require(self._rknn.accuracy_analysis(inputs, output_dir, target=None), 'accuracy_analysis')

    def start_simulator(self) -> None:
        _require(self._rknn.init_runtime(target=None), 'init_runtime')

    def infer(self, options: dict) -> None:
        import numpy as np

        with np.load('inputs.npz') as archive:
            inputs = [archive[f'arr_{index}'] for index in range(len(archive.files))]
        outputs = self._rknn.inference(inputs, **options)
        if outputs is None:
            raise RuntimeError('inference returned nothing, as it does for an input of an unsupported type')
        np.savez('outputs.npz', *outputs)


def _require(status: int | None, call: str) -> None:
    if status not in (0, None):
        raise RuntimeError(f'{call} returned {status}')


def _die_with_parent() -> None:
    # A build can keep this process away from its closed input for many minutes.
    if sys.platform == 'linux':
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def main() -> None:
    _die_with_parent()
    # The script's folder holds modules whose names could hide the toolkit's own imports.
    sys.path.pop(0)
    replies = os.fdopen(os.dup(1), 'w', buffering=1)
    toolkit = None
    for line in sys.stdin:
        request = json.loads(line)
        try:
            toolkit = toolkit or Toolkit()
            reply = {'result': getattr(toolkit, request['call'])(**request['arguments'])}
        except Exception as error:
            traceback.print_exc()
            # The toolkit puts a whole traceback into its messages.
            message = re.split(r'\n(?=\w+Error: )', str(error).strip())[-1].replace('ValueError: ', '', 1)
            reply = {'error': message or type(error).__name__, 'absent': toolkit is None}
        replies.write(f'{REPLY_MARK}{json.dumps(reply)}\n')


if __name__ == '__main__':
    main()
