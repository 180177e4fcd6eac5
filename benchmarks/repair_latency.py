"""How much slower in ONNX Runtime a repaired export is than the stock one, for each of the zoo's failing cases."""

from __future__ import annotations

import json
import statistics
import tempfile
from pathlib import Path

from mmdeploy_parity.cli.main import main as run_command
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.host import DeployedDetector
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.models.preprocessing import Pipelines
from mmdeploy_parity.repair.price import latency_ms
from mmdeploy_parity.samples.images import find_images

ZOO = Path(__file__).resolve().parent.parent / 'zoo'
TIMED_IMAGES = 5


def measure(model: str, deploy_cfg: str, work_dir: Path) -> tuple[float, float] | None:
    """Return the stock export's median latency, and the median ratio of the repaired one's to it."""
    configs = [ZOO / deploy_cfg, ZOO / model / 'model.py', ZOO / model / 'model.pth']
    images = find_images([ZOO / 'images'])
    arguments = [*configs, images[0].path, '--work-dir', work_dir, '--test-img', ZOO / 'images', '--fix']
    if run_command(['deploy', *map(str, arguments)]) or not (work_dir / 'fixed').exists():
        return None
    feed = DeployedDetector(Deployment.load(configs[0], configs[1], configs[2]), Pipelines()).feed
    engines = [OnnxEngine(folder / 'end2end.onnx') for folder in (work_dir, work_dir / 'fixed')]
    times = [latency_ms([(engine, [feed(image)]) for engine in engines]) for image in images[:TIMED_IMAGES]]
    return statistics.median(stock for stock, _ in times), statistics.median(fixed / stock for stock, fixed in times)


def main() -> None:
    rows = ['| Model | Stock, ms | Repaired over stock |', '|---|---|---|']
    for name, case in json.loads((ZOO / 'expected.json').read_text(encoding='utf-8')).items():
        if case['causes'] and name == case['model']:
            with tempfile.TemporaryDirectory() as folder:
                result = measure(case['model'], case['deploy'], Path(folder, 'work'))
            if result:
                rows.append(f'| {name} | {result[0]:.1f} | {result[1]:.2f} |')
    print('\n'.join(rows))


if __name__ == '__main__':
    main()
