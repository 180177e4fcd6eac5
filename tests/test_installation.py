"""Install the package as users do, into an environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.zoo import EXPORT_IMAGE, FEW_IMAGES, ROOT, Case, Outcome

pytestmark = pytest.mark.slow

SHIPPED = {'mmdeploy_parity': 'mmdeploy_parity', 'configs': 'mmdeploy_parity/configs'}


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(('PYTHONPATH', 'GIT_'))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope='module')
def source(tmp_path_factory):
    """A repository of what a build reads, since building litters its folder."""
    folder = tmp_path_factory.mktemp('source')
    for name in SHIPPED:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns('__pycache__'))
    for name in ('setup.py', 'pyproject.toml', 'README.md'):
        shutil.copy(ROOT / name, folder)
    author = ['-c', 'user.name=test', '-c', 'user.email=test@example.invalid', '-c', 'commit.gpgsign=false']
    for arguments in (['init'], ['add', '.'], ['commit', '-m', 'Add the package']):
        call('git', *author, *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize('origin', ['wheel', 'git'])
def test_the_installed_package_is_whole_changes_no_other_and_runs(source, tmp_path, origin):
    call(sys.executable, '-m', 'venv', '--system-site-packages', '--without-pip', 'env', cwd=tmp_path)
    pip, offline = [tmp_path / 'env/bin/python', '-m', 'pip'], ['--no-index', '--no-build-isolation']
    requirement = f'git+{source.as_uri()}'
    if origin == 'wheel':
        call(*pip, 'wheel', *offline, '--no-deps', requirement, cwd=tmp_path)
        (requirement,) = tmp_path.glob('*.whl')
    call(*pip, 'install', *offline, '--report', 'pip.json', requirement, cwd=tmp_path)
    installed = json.loads((tmp_path / 'pip.json').read_bytes())['install']
    assert [package['metadata']['name'].replace('-', '_') for package in installed] == ['mmdeploy_parity']

    (site,) = tmp_path.glob('env/lib/python*/site-packages')
    for name, target in SHIPPED.items():
        files = [file.relative_to(source / name) for file in (source / name).rglob('*.*')]
        assert files and [file for file in files if not (site / target / file).is_file()] == []
    where = call(pip[0], '-c', 'import mmdeploy_parity.configs as c; print(*c.__path__)', cwd=tmp_path)
    assert where.strip() == str(site / 'mmdeploy_parity/configs')

    if origin == 'wheel':
        # The repair needs the rewriters, and the report its templates.
        case = Case.of('faster_rcnn_hrnet')
        files = [site / 'mmdeploy_parity/configs/onnxruntime_dynamic.py', case.model_cfg, case.checkpoint, EXPORT_IMAGE]
        flags = ['--work-dir', 'out', '--test-img', *FEW_IMAGES[:2], '--fix']
        call(tmp_path / 'env/bin/mmdeploy-parity', 'deploy', *files, *flags, cwd=tmp_path)
        report = Outcome(0, tmp_path / 'out_parity').report
        assert (report['verdict'], report['repair']['verdict']) == ('fail', 'pass')
