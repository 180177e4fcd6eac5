from pathlib import Path

import pytest

from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.store.folder import ReportFolder, default_report_dir

PASSED = StageResult(type='Any', after='torch2onnx', runtime='onnxruntime', precision='fp32', verdict='pass')


@pytest.mark.parametrize('spelling', ['.', './', '../frcnn', '../frcnn/', 'sub/..'])
def test_the_report_goes_next_to_the_work_dir(tmp_path, monkeypatch, spelling):
    (tmp_path / 'frcnn').mkdir()
    monkeypatch.chdir(tmp_path / 'frcnn')
    assert default_report_dir(Path(spelling)) == tmp_path / 'frcnn_parity'


def test_the_report_goes_inside_where_the_parent_cannot_be_written(tmp_path, monkeypatch):
    # Permission bits do not bind root, but nobody can create a file beside this link to the current folder.
    work_dir = Path('/proc/self/cwd')
    monkeypatch.chdir(tmp_path)
    with open_run(default_report_dir(work_dir)) as run:
        run.mention_fallback(work_dir)
    assert 'Nothing can be written next to' in ReportFolder(tmp_path / 'parity').load_report().notices[0]


def test_a_new_run_retires_the_last_real_one(tmp_path):
    with open_run(tmp_path) as run:
        run.finish(PASSED)
    for _ in range(2):
        with pytest.raises(InputError), open_run(tmp_path):
            raise InputError('a typo')
        assert ReportFolder(tmp_path).load_report().verdict == 'inconclusive'
        assert ReportFolder(tmp_path / 'previous').load_report().verdict == 'pass'


def test_the_files_of_another_tool_are_left_alone(tmp_path):
    (tmp_path / 'report.json').write_text('{"mine": 1}')
    with pytest.raises(InputError, match='not from this tool'), open_run(tmp_path):
        pass
    assert (tmp_path / 'report.json').read_text() == '{"mine": 1}'
