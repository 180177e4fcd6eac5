import pytest

from tests.codebases.cases import HEATMAP, SCORES, SEGMENTOR
from tests.zoo import EXPORT_IMAGE, ROOT


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    """The zoo's datasets have paths relative to the project."""
    monkeypatch.chdir(ROOT)


def export(case, folder):
    case.deploy(folder / 'out', '--no-explain', '--dump-info', images=[EXPORT_IMAGE])
    return case, folder / 'out' / 'end2end.onnx'


@pytest.fixture(scope='session')
def scoring_segmentor(tmp_path_factory):
    folder = tmp_path_factory.mktemp('segmentor')
    return export(SEGMENTOR.changed(folder, deploy=SCORES), folder)


@pytest.fixture(scope='session')
def heatmap_file(tmp_path_factory):
    return export(HEATMAP, tmp_path_factory.mktemp('heatmap'))[1]
