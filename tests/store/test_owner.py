"""Only what a run has written is ever removed or replaced, and never what it reads."""

import shutil
from pathlib import Path

import pytest

from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.store.fixed_dir import FixedDir
from mmdeploy_parity.store.owner import InputFiles, OwnedFolder

PASSED = StageResult(type='Any', after='torch2onnx', runtime='onnxruntime', precision='fp32', verdict='pass')
RELEASED_RUN = Path(__file__).parent.parent / 'stored_runs/schema_1/masks'


def owner(folder, *reads):
    return OwnedFolder(folder, folder / '.ledger', InputFiles(reads))


def put(file, text='mine'):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def files(folder):
    found = (file.relative_to(folder) for file in folder.rglob('*') if file.is_file())
    return {file.as_posix() for file in found if not file.parts[0].startswith('.')}


def test_clearing_leaves_what_was_added_or_changed(tmp_path):
    for name in ('a/ours', 'a/edited', 'b/ours'):
        owner(tmp_path).write_text(name, 'ours')
    put(tmp_path / 'a/added'), put(tmp_path / 'a/edited')
    owner(tmp_path).clear()
    assert files(tmp_path) == {'a/added', 'a/edited'}
    assert not (tmp_path / 'b').exists()


@pytest.mark.parametrize('name', ['mine', 'mine/inside', 'link'])
def test_a_file_of_the_users_is_not_overwritten(tmp_path, name):
    (tmp_path / 'link').symlink_to(put(tmp_path / 'mine'))
    with pytest.raises(InputError, match='not from this tool'):
        owner(tmp_path).write_text(name, 'ours')
    assert (tmp_path / 'mine').read_text() == 'mine'


def test_a_file_that_the_run_reads_is_safe_under_any_name(tmp_path):
    (tmp_path / 'link').symlink_to(owner(tmp_path / 'out').write_text('model', 'ours'))
    for act in (OwnedFolder.clear, lambda folder: folder.write_text('model', 'new')):
        with pytest.raises(InputError, match='This run reads'):
            act(owner(tmp_path / 'out', tmp_path / 'link'))
    assert (tmp_path / 'link').read_text() == 'ours'


def test_what_other_code_writes_into_a_lent_folder_is_ours(tmp_path):
    put(tmp_path / 'mine')
    with owner(tmp_path).lending(['model', 'never written']):
        put(tmp_path / 'model'), put(tmp_path / 'engine')
    owner(tmp_path).clear()
    assert files(tmp_path) == {'mine'}


def test_a_damaged_ledger_reaches_nothing_outside_its_folder(tmp_path):
    outside = put(tmp_path / 'outside')
    put(tmp_path / 'out/.ledger', f'["../outside", ""]\n["{outside}", ""]\n["cut sho')
    owner(tmp_path / 'out').write_text('ours', 'ours')
    owner(tmp_path / 'out').clear()
    assert files(tmp_path) == {'outside'}


@pytest.mark.parametrize('first', ['failed', 'finished', 'released'])
def test_the_users_files_in_a_report_folder_outlive_any_number_of_runs(tmp_path, first):
    if first == 'released':
        shutil.copytree(RELEASED_RUN, tmp_path, dirs_exist_ok=True)
    else:
        with open_run(tmp_path) as run:
            if first == 'finished':
                run.finish(PASSED)
    mine = {
        'run/exp1/best.pth',
        'run/features.npz',
        'run/thumbnails/cat.jpg',
        'previous/run/last.pth',
        'previous/notes',
    }
    for name in mine:
        put(tmp_path / name)
    for _ in range(3):
        with open_run(tmp_path) as run:
            run.files.write_text('run/reference.npz', 'ours')
            run.finish(PASSED)
    ours = {'report.json', 'report.html', 'junit.xml', 'summary.md', 'parity.log', 'run/reference.npz'}
    assert files(tmp_path) == mine | ours | {f'previous/{name}' for name in ours}


def test_a_released_run_is_retired_whole(tmp_path):
    shutil.copytree(RELEASED_RUN, tmp_path, dirs_exist_ok=True)
    with open_run(tmp_path):
        assert files(tmp_path / 'previous') == files(RELEASED_RUN)


@pytest.mark.parametrize('read', ['run/model.onnx', 'run', 'run/*.onnx', 'previous/run/model.onnx'])
def test_a_run_does_not_retire_its_own_input(tmp_path, read):
    for _ in range(2):
        with open_run(tmp_path) as run:
            run.files.write_text('run/model.onnx', 'ours')
            run.finish(PASSED)
    before = files(tmp_path)
    with pytest.raises(InputError, match='This run reads'), open_run(tmp_path, reads=[tmp_path / read]):
        pass
    assert files(tmp_path) == before


def test_a_released_repair_is_set_aside_and_the_users_files_stay(tmp_path):
    fixed = tmp_path / 'fixed'
    released = {'end2end.onnx', 'deploy_cfg.py', 'calibration/0.npy', 'calibration/dataset.txt'}
    for name in (*released, '.parity/lock', 'calibration/00.jpg', 'notes.txt'):
        put(fixed / name, '0.npy')
    for _ in range(2):
        FixedDir(tmp_path, InputFiles()).empty()
    assert files(fixed) == {'calibration/00.jpg', 'notes.txt'}
    assert files(fixed / '.parity/earlier') == released
