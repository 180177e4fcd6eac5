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
from mmdeploy_parity.files import read_text
from mmdeploy_parity.models.deployment import read_config
from mmdeploy_parity.samples.arrays import find_samples
from mmdeploy_parity.samples.datasets import find_dataset
from mmdeploy_parity.samples.images import write_image
from tests.zoo import FEW_IMAGES, ROOT, Case, Outcome, repr_config, run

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


def test_a_folder_of_mostly_lfs_pointers_does_not_pass_and_every_report_says_why(clean, tmp_path):
    (tmp_path / 'images').mkdir()
    shutil.copy(PHOTO, tmp_path / 'images')
    for number in range(11):
        (tmp_path / f'images/lfs_{number}.jpg').write_text('version https://git-lfs.github.com/spec/v1\nsize 9\n')
    outcome = SSD.check([exported(clean)], tmp_path / 'report', images=[tmp_path / 'images'])
    assert outcome.exit_code == 3
    for name in ('report.html', 'summary.md', 'junit.xml'):
        assert '11 of 12 images had to be skipped' in (outcome.report_dir / name).read_text(encoding='utf-8')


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


@pytest.mark.parametrize('stage', ['DetectionParity', 'TensorParity'])
def test_an_image_that_the_pipeline_cannot_take_is_skipped_and_named(exported, tmp_path, stage):
    sliver = write_image(tmp_path / 'sliver.png', np.zeros((4, 4000, 3), np.uint8)).path
    stages = {'parity_config': dict(stages=[dict(type=stage, after='torch2onnx')])}
    case = Case.of('yolox').changed(tmp_path, deploy=stages)
    outcome = case.check([exported('yolox')], tmp_path / 'report', '--no-explain', images=[*FEW_IMAGES, sliver])
    (skipped,) = outcome.report['skipped_samples']
    assert skipped['name'].endswith('sliver.png') and '4000x4' in skipped['reason']
    assert (outcome.stage['summary']['samples'], outcome.stage['error']) == (len(FEW_IMAGES), None)
    assert 'sliver.png' in (outcome.report_dir / 'summary.md').read_text(encoding='utf-8')


@pytest.mark.parametrize('listed', [False, True])
def test_names_in_gbk_are_shown_as_text(tmp_path, listed):
    (tmp_path / '验证').mkdir()
    file = tmp_path / '验证' / os.fsdecode('测试.jpg'.encode('gbk'))
    other = shutil.copy(PHOTO, tmp_path)
    shutil.copy(PHOTO, file)
    sources = [file, other] if listed else [tmp_path]
    assert '验证/测试.jpg' in [sample.name for sample in find_dataset(sources).samples]
    assert '测试.jpg' in [sample.name for sample in find_samples(sources, ['x'])]


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16', 'gb18030'])
@pytest.mark.parametrize('text', ['', '行人', '猫café.jpg', "# -*- coding: gbk -*-\r\nclasses = ['行人', 'é']"])
def test_short_and_mixed_texts_are_read_as_written(tmp_path, text, encoding):
    (tmp_path / 'a.txt').write_bytes(text.encode(encoding))
    assert read_text(tmp_path / 'a.txt') == text


@pytest.mark.parametrize('depth', [200, 900, 100_000])
def test_deeply_nested_files_are_bad_input(clean, tmp_path, depth):
    nested = '[' * depth + ']' * depth

    def written(name, text):
        (tmp_path / name).write_text(text.replace('NESTED', nested))
        return tmp_path / name

    coco = written('coco.json', '{"images": [{"id": NESTED, "file_name": "a.jpg"}]}')
    assert SSD.check([exported(clean)], tmp_path / 'report', images=[coco]).exit_code == 2
    for suffix in ('json', 'yaml'):
        config = written(f'deploy.{suffix}', '{"backend_config": NESTED}')
        assert Case(config, SSD.model_cfg, SSD.checkpoint).deploy(tmp_path / 'out').exit_code == 2
        settings = written(f'rknn.{suffix}', '{"config": {"target_platform": "rk3588", "mean_values": NESTED}}')
        assert (
            run('tensors', exported(clean), '--inputs', PHOTO, '--rknn', settings, '--report-dir', tmp_path / 'r') == 2
        )
    assert run('judge', written('report.json', '{"generator": NESTED}')) == 2


def test_yaml_that_holds_itself_is_bad_input(clean, tmp_path, capfd):
    (tmp_path / 'rknn.yaml').write_text('config: &self {target_platform: rk3588, a: *self, b: *self}')
    assert (
        run('tensors', exported(clean), '--inputs', PHOTO, '--rknn', tmp_path / 'rknn.yaml', '--report-dir', tmp_path)
        == 2
    )
    assert 'nested too deeply' in capfd.readouterr().err
