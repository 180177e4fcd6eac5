"""Shows that the RKNN simulator gets model.onnx wrong. Needs NumPy and rknn-toolkit2, and no board.

expected.npz holds what ONNX Runtime computes from inputs.npz. The exit code is 1 while the fault is there.
"""

import json
import sys
from pathlib import Path

import numpy as np


def load(path: Path) -> list:
    with np.load(path) as archive:
        return [archive[f'arr_{index}'] for index in range(len(archive.files))]


def main() -> int:
    from rknn.api import RKNN

    folder = Path(__file__).resolve().parent
    settings, inputs = json.loads((folder / 'settings.json').read_text(encoding='utf-8')), load(folder / 'inputs.npz')
    rknn = RKNN()
    rknn.config(**settings['config'])
    rknn.load_onnx(model=str(folder / 'model.onnx'))
    rknn.build(do_quantization=False)
    rknn.init_runtime()
    outputs = rknn.inference(inputs, data_format=['nchw'] * len(inputs))
    errors = [
        np.linalg.norm(output.ravel() - expected.ravel()) / np.linalg.norm(expected)
        for output, expected in zip(outputs, load(folder / 'expected.npz'))
    ]
    print('Relative L2 error against ONNX Runtime:', ', '.join(f'{error:.3g}' for error in errors))
    return 0 if all(error <= settings['max_relative_l2'] for error in errors) else 1


if __name__ == '__main__':
    sys.exit(main())
