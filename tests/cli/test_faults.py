"""A full disk, a kill at any moment and a hung worker, all for real."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.errors import ToolkitError
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from tests.custom_stages import toolkit_workers
from tests.zoo import ROOT

pytestmark = pytest.mark.slow


def assert_whole(files):
    if 'report.json' in files:
        json.loads(files['report.json'])
    if 'junit.xml' in files:
        ElementTree.fromstring(files['junit.xml'])
    if 'report.html' in files:
        assert files['report.html'].rstrip().endswith('</html>')


def test_a_full_disk_is_never_a_pass(tmp_path):
    disk = tmp_path / 'disk'
    disk.mkdir()
    # The mount belongs to the new process alone, and goes away with it.
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"'
    on_small_disk = ['unshare', '--map-root-user', '--mount', 'sh', '-c', script, disk]
    if not shutil.which('unshare') or subprocess.run([*on_small_disk, 'true']).returncode:
        pytest.skip('This system lets no process mount a small disk of its own.')
    command = [*on_small_disk, sys.executable, '-m', 'tests.cli.fill_disk', disk, tmp_path / 'rows.json']
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / 'rows.json').read_text())
    assert rows[0]['exit_code'] != 0 and rows[-1]['exit_code'] == 0
    for row, printed in zip(rows, done.stderr.split('ROOM ')[1:]):
        files = row['after']
        assert_whole(files)
        assert row['model_is_whole']
        assert row['exit_code'] == 0 or not set(files.values()) & set(row['before'].values()), 'A stale file is left.'
        verdict = json.loads(files.get('report.json', '{}')).get('verdict')
        assert (row['exit_code'], verdict) in [(0, 'pass'), (3, 'inconclusive'), (3, None)], printed
        assert 'Traceback' not in printed


KEEP_PASSING = """
import sys
from pathlib import Path
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.check.run import open_run

passed = StageResult(type='Any', after='torch2onnx', runtime='onnxruntime', precision='fp32', verdict='pass')
while True:
    with open_run(Path(sys.argv[1])) as run:
        run.finish(passed)
    print(flush=True)
"""


def test_a_kill_while_reports_are_written_leaves_whole_files_and_the_users_own(tmp_path):
    (tmp_path / 'notes.txt').write_text('mine')
    chance = random.Random(0)
    for _ in range(5):
        with subprocess.Popen([sys.executable, '-c', KEEP_PASSING, tmp_path], stdout=subprocess.PIPE, cwd=ROOT) as run:
            try:
                assert run.stdout.readline()
                time.sleep(chance.uniform(0, 0.05))
            finally:
                run.kill()
        for folder in (tmp_path, tmp_path / 'previous'):
            assert_whole({file.name: file.read_text(encoding='utf-8') for file in folder.glob('[rj]*.*')})
    with open_run(tmp_path):
        pass
    assert (tmp_path / 'notes.txt').read_text() == 'mine'


def test_a_hung_worker_is_stopped():
    with Worker() as worker:
        worker.call('configure', config={'target_platform': 'rk3588'})
        (process_id,) = (n for n in toolkit_workers(os.getpid()) if worker.folder.samefile(f'/proc/{n}/cwd'))
        os.kill(process_id, signal.SIGSTOP)
        with pytest.raises(ToolkitError, match='hung'):
            worker.call('configure', seconds=0.2, config={'target_platform': 'rk3588'})
    assert process_id not in toolkit_workers(os.getpid())
    assert not worker.folder.exists()
