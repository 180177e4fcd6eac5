"""``judge``: new verdicts from stored runs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mmdeploy_parity.report.writer import render_json
from mmdeploy_parity.store.stored_run import StoredRun
from tests.tensor_cases import without_packages
from tests.zoo import FEW_IMAGES, ROOT, Case, Outcome, run

STORED = Path(__file__).parent.parent / 'stored_runs'


def judge(*arguments, to):
    return Outcome(run('judge', *arguments, '--report-dir', to), to)


@pytest.fixture(scope='module')
def stock(exported, tmp_path_factory):
    return Case.of('retinanet').check([exported('retinanet')], tmp_path_factory.mktemp('stock'))


def test_the_stored_settings_give_the_stored_verdict_without_torch(stock, tmp_path):
    program = (
        without_packages('torch', 'onnxruntime') + 'from mmdeploy_parity.cli.main import run_program; run_program()'
    )
    arguments = ['judge', stock.report_dir, '--report-dir', tmp_path]
    outcome = Outcome(subprocess.run([sys.executable, '-c', program, *arguments], cwd=ROOT).returncode, tmp_path)
    assert outcome.exit_code == stock.exit_code == 1
    for key in ('summary', 'causes', 'unexplained', 'worst_samples'):
        assert outcome.stage[key] == stock.stage[key]


def test_a_looser_tolerance_passes_and_leaves_the_stored_run_alone(stock, tmp_path):
    before = stock.report
    outcome = judge(stock.report_dir, '--tolerance', 'min_iou=0.8', to=tmp_path)
    assert (outcome.exit_code, outcome.causes(), stock.report) == (0, set(), before)
    assert any('clip_to_padded' in note for note in outcome.stage['notes'])


def test_two_runs_are_compared_on_the_images_that_they_share(stock, exported, tmp_path):
    case = Case.of('retinanet')
    same = case.check([exported('retinanet')], tmp_path / 'same', '--no-explain', images=FEW_IMAGES)
    outcome = judge(stock.report_dir, same.report_dir, to=tmp_path / 'a')
    assert (outcome.exit_code, outcome.stage['summary']['samples']) == (0, len(FEW_IMAGES))
    other = Case.of('yolox').check([exported('yolox')], tmp_path / 'other', images=FEW_IMAGES)
    assert judge(stock.report_dir, other.report_dir, to=tmp_path / 'b').exit_code == 1


@pytest.mark.parametrize(
    ('flags', 'advice'),
    [
        (['--tolerance', 'min_iuo=0.5'], "Did you mean 'min_iou'"),
        (['--tolerance', '0.5'], 'KEY=VALUE'),
        (['--after', 'onnx2rknn'], 'no stage after'),
        (['--max-map-drop', '0.1'], 'needs mAP'),
    ],
)
def test_bad_options_are_refused(stock, flags, advice, tmp_path, capfd):
    assert judge(stock.report_dir, *flags, to=tmp_path).exit_code == 2
    assert advice in capfd.readouterr().err


def test_the_new_report_cannot_replace_the_stored_run(stock):
    assert judge(stock.report_dir, to=stock.report_dir).exit_code == 2
    assert stock.report['stages']


def contains(whole, part):
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(key in whole and contains(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize('folder', sorted(STORED.glob('schema_*/*')), ids=lambda folder: folder.name)
def test_a_run_that_a_release_stored_opens_whole(folder, tmp_path):
    stored = json.loads((folder / 'report.json').read_text(encoding='utf-8'))
    opened = StoredRun.open(shutil.copytree(folder, tmp_path / 'stored'))
    assert contains(json.loads(render_json(opened.report)), stored)
    outcome = judge(opened.folder, to=tmp_path / 'judged')
    assert outcome.report['verdict'] == stored['verdict']
    assert contains([stage['summary'] for stage in outcome.report['stages']], [s['summary'] for s in stored['stages']])
