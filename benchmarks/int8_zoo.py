"""Judge healthy and badly calibrated int8 RKNN builds of the zoo's models.

Prints the figures of the table in docs/score.md. The builds and their reports go under work_dirs/int8_zoo/.
"""

from __future__ import annotations

import json
from pathlib import Path

from mmdeploy_parity.cli.main import main as run_command
from mmdeploy_parity.files import write_text
from mmdeploy_parity.samples.images import find_images, write_image

ROOT = Path(__file__).resolve().parent.parent
ZOO, OUTPUT = ROOT / 'zoo', ROOT / 'work_dirs' / 'int8_zoo'
SHAPES = dict(rtmdet=[192, 192], yolox=[192, 192], yolov3=[192, 192], retinanet=[224, 160], ssd=[160, 160])


def calibrations() -> dict[str, Path | None]:
    """Return a folder of images for each kind of build. With none, the toolkit gets the export image's file."""
    for sample in find_images([ZOO / 'calibration']):
        write_image(OUTPUT / 'dark' / f'{sample.name}.png', sample.read() // 4)
    return {'16 images': ZOO / 'calibration', 'export image': None, 'darkened images': OUTPUT / 'dark'}


def measure(model: str, name: str, calibration: Path | None) -> str:
    deploy_cfg, work_dir = OUTPUT / f'{model}.py', OUTPUT / f'{model}_{name.replace(" ", "_")}'
    base = str(ROOT / 'configs' / f'rknn_int8_{model}.py')
    write_text(deploy_cfg, f'_base_ = [{base!r}]\nonnx_config = dict(input_shape={SHAPES[model]})\n')
    arguments = [deploy_cfg, ZOO / model / 'model.py', ZOO / model / 'model.pth', ZOO / 'images' / '00.jpg']
    arguments += [
        '--work-dir',
        work_dir,
        '--test-img',
        ZOO / 'images',
        '--accept',
        'keep_ratio_dropped',
        '--no-explain',
    ]
    arguments += ['--quant-image-dir', calibration] if calibration else []
    run_command(['deploy', *map(str, arguments)])
    stage = json.loads(Path(f'{work_dir}_parity', 'report.json').read_bytes())['stages'][-1]
    harm = stage['summary']['harm']
    return f'{stage["verdict"]}, {harm["kept"]} of {harm["objects"]} kept'


def main() -> None:
    builds = calibrations()
    rows = [['Model', *builds], ['---'] * (len(builds) + 1)]
    rows += [[model, *(measure(model, *build) for build in builds.items())] for model in SHAPES]
    print('', *(f'| {" | ".join(row)} |' for row in rows), sep='\n')


if __name__ == '__main__':
    main()
