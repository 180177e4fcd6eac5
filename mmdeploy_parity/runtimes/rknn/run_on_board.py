"""Run model.rknn on this board and record its outputs. Needs only NumPy and rknn-toolkit-lite2.

Usage: python3 run_on_board.py
Then copy the folder "outputs" back, and name it after --recorded.
"""

import json
import sys
from pathlib import Path

import numpy as np


def main() -> None:
    from rknnlite.api import RKNNLite

    folder = Path(__file__).resolve().parent
    manifest = json.loads((folder / 'manifest.json').read_text(encoding='utf-8'))
    runtime = RKNNLite()
    if runtime.load_rknn(str(folder / 'model.rknn')) != 0 or runtime.init_runtime() != 0:
        sys.exit('The runtime cannot load model.rknn, which was built for ' + manifest['target_platform'])
    (folder / 'outputs').mkdir(exist_ok=True)
    for number, sample in enumerate(manifest['samples']):
        inputs = [np.fromfile(folder / item['file'], item['dtype']).reshape(item['shape']) for item in sample['inputs']]
        outputs = runtime.inference(inputs=inputs, **manifest['inference'])
        if outputs is None:
            sys.exit(f'inference returned nothing for sample {number}')
        digests = dict(inputs_sha256=sample['sha256'], build_sha256=manifest['build_sha256'])
        labels = {name: list(bytes.fromhex(digest)) for name, digest in digests.items()}
        np.savez(folder / 'outputs' / f'{number}.npz', *outputs, **labels)
    runtime.release()
    print('The outputs are in', folder / 'outputs')


if __name__ == '__main__':
    main()
