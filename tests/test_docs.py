"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.zoo import ROOT

PAGES = [*ROOT.glob('*.md'), *ROOT.glob('docs/*.md'), ROOT / 'zoo' / 'README.md']


def blocks(page, language):
    return re.findall(rf'```{language}\n(.*?)```', (ROOT / page).read_text(encoding='utf-8'), re.S)


def commands(page):
    lines = (line for block in blocks(page, 'sh') for line in block.replace('\\\n', '').splitlines())
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.slow
def test_the_readmes_commands_run(tmp_path):
    for name in ('configs', 'tools', 'zoo'):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / '.venv').symlink_to(sys.prefix)
    ours = [command for command in commands('README.md') if command[0].startswith('.venv/')]
    assert [subprocess.run(command, cwd=tmp_path).returncode for command in ours] == [0, 1, 0]
    assert (tmp_path / 'out/retinanet/fixed/end2end.onnx').is_file()
    assert (tmp_path / 'out/retinanet_parity/report.html').is_file()


def test_the_readmes_make_targets_are_what_ci_runs():
    ci = (ROOT / '.ci/run').read_text(encoding='utf-8').splitlines()
    targets = [shlex.join(command) for command in commands('README.md') if command[0] == 'make']
    assert targets and set(targets) <= set(ci)


def test_the_chinese_quick_start_has_the_same_commands():
    assert commands('README_zh-CN.md') == commands('README.md')


@pytest.mark.slow
def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(blocks('docs/api.md', 'python')[0], scope)
    assert [stage.verdict for stage in scope['report'].stages] == ['pass', 'pass']


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r'\]\((?!https?:)([^)#]*)#?([^)]*)\)', page.read_text(encoding='utf-8')):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r'^#+ (.*)', target.read_text(encoding='utf-8'), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r'[^\w -]', '', text).lower().replace(' ', '-') for text in headings]
