"""The manual's commands run, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys

import pytest

from tests.tensor_cases import without_packages
from tests.zoo import ROOT, run

START = 'docs/start.md'
PAGES = [*ROOT.glob('*.md'), *ROOT.glob('docs/**/*.md'), ROOT / 'zoo' / 'README.md']


def blocks(page, language):
    return re.findall(rf'```{language}\n(.*?)```', (ROOT / page).read_text(encoding='utf-8'), re.S)


def commands(page):
    lines = (line for block in blocks(page, 'sh') for line in block.replace('\\\n', '').splitlines())
    return [shlex.split(line, comments=True) for line in lines]


def assert_shown(text, printed):
    """Each row of the manual's output is printed. Figures in int8 vary with the CPU, so no share is compared."""

    def plain(words):
        return re.sub(r'\d+\.\d+%?|\d+%', '#', ' '.join(words.split()))

    for row in re.split(r'\n(?=(?: {6})?\w)', text):
        assert plain(row) in plain(printed)


@pytest.mark.slow
@pytest.mark.parametrize(('step', 'exit_code'), enumerate([1, 0]))
def test_the_walk_throughs_with_a_detector(step, exit_code, tmp_path, monkeypatch, capfd):
    for name in ('configs', 'zoo'):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    assert run(*commands(START)[step][1:]) == exit_code
    printed = capfd.readouterr().out
    assert_shown(blocks(START, 'text')[step], printed)
    assert len(printed[printed.index('FAIL') :].splitlines()) <= 15


def run_without_openmmlab(command, folder, *others):
    program = without_packages(*others) + 'from mmdeploy_parity.cli.main import run_program; run_program()'
    return subprocess.run([sys.executable, '-c', program, *command[1:]], cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_the_walk_through_with_a_yolo_and_its_scripts(tmp_path, monkeypatch):
    (_, script, folder), convert, demo, with_settings = commands(START)[2:6]
    (tmp_path / 'zoo').symlink_to(ROOT / 'zoo')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, 'argv', [script, folder])
    runpy.run_path(str(ROOT / script), run_name='__main__')
    converted, checked = run_without_openmmlab(convert, tmp_path), run_without_openmmlab(demo, tmp_path, 'torch')
    assert (converted.returncode, checked.returncode) == (0, 1)
    assert_shown(blocks(START, 'text')[2], converted.stdout)
    assert_shown(blocks(START, 'text')[3], checked.stdout)
    assert run_without_openmmlab(with_settings, tmp_path, 'torch').returncode == 1


@pytest.mark.slow
def test_the_walk_through_without_openmmlab(tmp_path):
    (_, script, folder), command = commands(START)[6:]
    subprocess.run([sys.executable, ROOT / script, folder], cwd=tmp_path, check=True)
    done = run_without_openmmlab(command, tmp_path, 'torch')
    assert done.returncode == 0
    assert_shown(blocks(START, 'text')[4], done.stdout)


def test_the_causes_command(capsys):
    assert (run('causes', 'sdk_clip'), run('causes', 'sdk_clips')) == (0, 2)
    printed = capsys.readouterr()
    assert 'Accept it.' in ' '.join(printed.out.split()) and "'sdk_clip'" in printed.err


def test_the_readmes_make_targets_are_what_ci_runs():
    ci = (ROOT / '.ci/run').read_text(encoding='utf-8').splitlines()
    targets = [shlex.join(command) for command in commands('README.md') if command[0] == 'make']
    assert targets and set(targets) <= set(ci)


@pytest.mark.parametrize(('page', 'translation'), [('README.md', 'README_zh-CN.md'), (START, 'docs/zh-CN/start.md')])
def test_a_chinese_page_has_the_same_commands_and_output(page, translation):
    assert commands(translation) == commands(page)
    assert blocks(translation, 'text') == blocks(page, 'text')


@pytest.mark.slow
def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(blocks('docs/api.md', 'python')[0], scope)
    assert [stage.verdict for stage in scope['report'].stages] == ['pass', 'pass']


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)\)', page.read_text(encoding='utf-8')):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r'^#+ (.*)', target.read_text(encoding='utf-8'), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r'[^\w -]', '', text).lower().replace(' ', '-') for text in headings]
