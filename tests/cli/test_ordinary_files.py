"""Files as people really have them give the results that clean ones give."""

import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.runners.deployment import read_config
from tests.zoo import FEW_IMAGES, ROOT, Case, Outcome, repr_config

SSD = Case.of('ssd')
PHOTO = FEW_IMAGES[0]


@pytest.fixture(scope='module')
def clean(tmp_path_factory):
    outcome = SSD.deploy(tmp_path_factory.mktemp('clean') / 'out', images=[PHOTO])
    assert outcome.exit_code == 0
    return outcome


def exported(outcome):
    return outcome.stage['model_files'][0]


def count(outcome):
    return outcome.stage['summary']['reference_count']


def test_each_form_of_an_image_gives_its_detections(clean, tmp_path):
    folder = tmp_path / '验证 集'
    (folder / 'nested/deeper').mkdir(parents=True)
    bgr = cv2.imread(str(PHOTO))
    picture = Image.fromarray(bgr[..., ::-1])
    picture.convert('RGBA').save(folder / 'with alpha.PNG')
    cv2.imencode('.png', bgr.astype(np.uint16) * 257)[1].tofile(folder / 'nested/十六位.png')
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(folder / 'nested/deeper/turned.png', exif=exif)
    shutil.copy(PHOTO, folder / os.fsdecode('测试.JPG'.encode('gbk')))
    for stray in ('Thumbs.db', 'labels.xml', '._with alpha.PNG', 'empty.jpg'):
        (folder / stray).touch()
    (folder / 'cut.jpg').write_bytes(PHOTO.read_bytes()[:3000])

    outcome = SSD.check([exported(clean)], tmp_path / 'report', images=[folder])
    assert (outcome.exit_code, count(outcome)) == (0, 4 * count(clean))
    skipped = json.dumps(outcome.report['skipped_samples'])
    assert len(outcome.report['skipped_samples']) == 2 and 'cut.jpg' in skipped and 'empty.jpg' in skipped


def test_an_onnx_file_with_external_data(clean, tmp_path, capfd):
    file = tmp_path / '模型 1/end2end.onnx'
    file.parent.mkdir()
    onnx.save(onnx.load(exported(clean)), file, save_as_external_data=True, location='weights.bin')
    outcome = SSD.check([file], tmp_path / 'report', images=[PHOTO])
    assert (outcome.exit_code, count(outcome)) == (0, count(clean))

    # Neither the earlier pass nor a cache may stand for weights that have changed or gone.
    data = file.with_name('weights.bin')
    data.write_bytes(bytes(data.stat().st_size))
    assert SSD.check([file], tmp_path / 'report', '--no-explain', images=[PHOTO]).exit_code == 1
    for damage in (lambda: data.write_bytes(bytes(100)), data.unlink):
        damage()
        assert SSD.check([file], tmp_path / 'report', images=[PHOTO]).exit_code == 2
        assert 'weights.bin' in capfd.readouterr().err


@pytest.mark.parametrize('encoding', ['utf-8-sig', 'utf-16', 'gbk'])
@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('a.py', "# 配置\r\n_base_ = 'base.py'\r\n\r\nsize = 1\r\n"),
        ('a.json', '{"_base_": "base.py",\r\n"size": 1}'),
        ('a.yaml', '# 配置\r\n_base_: base.py\r\nsize: 1\r\n'),
    ],
)
def test_a_config_and_its_base_in_any_editors_encoding(tmp_path, name, text, encoding):
    (tmp_path / 'base.py').write_bytes("classes = ['行人']\r\n".encode(encoding))
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_config(tmp_path / name, 'config').to_dict() == dict(classes=['行人'], size=1)


@pytest.mark.parametrize(
    ('text', 'message'),
    [('model = dict(', 'SyntaxError'), ("_base_ = 'gone.py'", 'gone.py'), ('raise SystemExit(0)', 'Cannot load')],
)
def test_a_config_that_does_not_load_is_bad_input(tmp_path, text, message):
    (tmp_path / 'a.py').write_text(text)
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / 'a.py', 'config')


def test_a_misspelt_file_name_gets_a_suggestion():
    with pytest.raises(InputError, match=r'did you mean onnxruntime_dynamic\.py'):
        read_config(ROOT / 'configs/onnxruntime-dynamic.py', 'config')


@pytest.mark.slow
def test_a_project_from_a_chinese_windows(tmp_path):
    """GBK files, backslashes, a GBK console, and no default encoding to lean on."""
    (tmp_path / 'data/验证 集').mkdir(parents=True)
    Image.open(PHOTO).convert('L').save(tmp_path / 'data/验证 集/灰度.JPG')
    shutil.copy(PHOTO, tmp_path / 'data/验证 集/彩色😀.jpg')
    model = read_config(SSD.model_cfg, 'config').to_dict()
    del model['test_pipeline']
    deploy = read_config(SSD.deploy_cfg, 'config').to_dict()
    deploy['parity_config'] = dict(images='data\\验证 集', report_dir='报告')
    for name, values in (('部署.py', deploy), ('模型.py', model)):
        (tmp_path / name).write_bytes(repr_config(values).replace('\n', '\r\n').encode('gbk'))
    strict = ['-X', 'warn_default_encoding']
    arguments = ['部署.py', '模型.py', SSD.checkpoint, 'data/验证 集/灰度.JPG', '--work-dir', '输出 1']
    done = subprocess.run(
        [sys.executable, *strict, ROOT / 'tools/deploy_parity.py', *arguments],
        cwd=tmp_path,
        env=dict(os.environ, PYTHONIOENCODING='gbk'),
        capture_output=True,
    )
    outcome = Outcome(done.returncode, tmp_path / '报告')
    assert (outcome.exit_code, outcome.stage['summary']['samples']) == (0, 2)
    assert '报告' in done.stdout.decode('gbk')
    lines = (done.stderr + (outcome.report_dir / 'parity.log').read_bytes()).splitlines()
    assert not [line for line in lines if b'EncodingWarning' in line and bytes(ROOT / 'mmdeploy_parity') in line]
