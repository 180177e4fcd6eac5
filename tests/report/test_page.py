"""The page of a real run, as a browser lays it out, and its JSON against the published schema."""

import html
import json
import os
import re
import shutil
import subprocess

import jsonschema
import pytest
import torch

from tests.zoo import FEW_IMAGES, ZOO, Case
from tools import generate

CHROMIUM = shutil.which('chromium') or shutil.which('chromium-browser')
QUIET = ('disable-gpu', 'disable-quic', 'no-first-run', 'disable-background-networking', 'disable-component-update')

# The report allows no script, so this page holds it in a frame and measures it from outside.
PROBE = """<meta charset="utf-8"><iframe src="report.html" width="%d" height="800"></iframe><pre></pre><script>
onload = () => {
  const view = frames[0], page = view.document, all = selector => [...page.querySelectorAll(selector)];
  const shown = selector => all(selector).filter(node => node.getBoundingClientRect().width > 0).length;
  const glyph = text => {
    const context = document.createElement('canvas').getContext('2d');
    context.font = '20px ' + view.getComputedStyle(page.body).fontFamily;
    context.fillText(text, 0, 20);
    return context.canvas.toDataURL();
  };
  const found = {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    requests: view.performance.getEntriesByType('resource').map(entry => entry.name),
    firstScreen: all('header h1, header li').filter(n => n.getBoundingClientRect().top < 800).map(n => n.innerText),
    text: page.body.textContent,
    glyphsDiffer: glyph('方') != glyph('圆'),
    dashes: ['reference', 'converted'].map(side => view.getComputedStyle(all(`.samples .${side}`)[0]).strokeDasharray),
    boxes: [shown('.samples .reference'), shown('.samples .converted')],
  };
  all('.show-converted').forEach(box => box.click());
  found.boxesAfterClick = [shown('.samples .reference'), shown('.samples .converted')];
  document.querySelector('pre').textContent = JSON.stringify(found);
};
</script>"""


@pytest.fixture(scope='module')
def outcome(exported, tmp_path_factory):
    folder, case = tmp_path_factory.mktemp('page'), Case.of('retinanet')
    checkpoint = torch.load(case.checkpoint)
    checkpoint['meta'] = dict(dataset_meta=dict(classes=['方块', '圆盘', '楔形']))
    case.checkpoint = folder / 'model.pth'
    torch.save(checkpoint, case.checkpoint)
    coco = json.loads((ZOO / 'annotations.json').read_text())
    coco['images'] = coco['images'][: len(FEW_IMAGES) + 1]
    for image in coco['images']:
        name, image['file_name'] = image['file_name'], f'验证集_{"a_long_name_" * 8}{image["file_name"]}'
        shutil.copyfile(ZOO / 'images' / name, folder / image['file_name'])
    (folder / 'coco.json').write_text(json.dumps(coco))
    return case.check([exported('retinanet')], folder / 'report', '--fix', images=[folder / 'coco.json'])


def test_the_report_fits_the_published_schema(outcome):
    assert generate.SCHEMA.read_text(encoding='utf-8') == generate.schema(), 'Run tools/generate.py.'
    schema = json.loads(generate.schema())
    jsonschema.validate(outcome.report, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(dict(outcome.report, verdict='maybe'), schema)


def browse(outcome, width, tmp_path):
    probe = outcome.report_dir / 'probe.html'
    probe.write_text(PROBE % width, encoding='utf-8')
    flags = [
        'headless',
        *QUIET,
        'disable-sync',
        'allow-file-access-from-files',
        f'user-data-dir={tmp_path}',
        'dump-dom',
    ]
    flags += ['no-sandbox'] if hasattr(os, 'geteuid') and os.geteuid() == 0 else []
    command = [CHROMIUM, *(f'--{flag}' for flag in flags), probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding='utf-8', timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search('<pre>(.*?)</pre>', dom, re.S)[1]))


def has_chinese_font():
    return bool(shutil.which('fc-list') and subprocess.run(['fc-list', ':lang=zh'], capture_output=True).stdout)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason='needs chromium on PATH')
@pytest.mark.skipif(not has_chinese_font(), reason='needs a Chinese font, such as fonts-noto-cjk')
def test_chinese_names_have_glyphs(outcome, tmp_path):
    assert browse(outcome, 1280, tmp_path)['glyphsDiffer']


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason='needs chromium on PATH')
@pytest.mark.parametrize('width', [360, 1280])
def test_the_page_in_a_browser(outcome, width, tmp_path):
    page = browse(outcome, width, tmp_path)
    assert (page['overflow'], page['requests']) == (0, [])
    assert all(words in ' '.join(page['firstScreen']) for words in ('FAIL', 'rewritten functions', 'clip_to_padded'))
    assert 'Not checked' in ' '.join(page['firstScreen'])
    assert '验证集' in page['text'] and re.search('方块|圆盘|楔形', page['text'])
    assert page['dashes'][0] != page['dashes'][1]
    assert min(page['boxes']) > 0 and page['boxesAfterClick'] == [page['boxes'][0], 0]
