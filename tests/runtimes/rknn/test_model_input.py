"""The model's input, stated apart from the toolkit's settings, and the faults that are only warned of."""

import json

import cv2
import numpy as np
import pytest

from examples.similarity import convolution, pictures
from mmdeploy_parity.check.run import open_run
from mmdeploy_parity.drivers.simulate import load_build
from mmdeploy_parity.drivers.tensor_samples import FileSamples, Inputs
from mmdeploy_parity.errors import InputError
from tests.tensor_cases import IMAGENET, Net, TensorCase, calibration_pixels, each, finding, images, nhwc, plain

BGR_IMAGENET = dict(channel_order='bgr', **IMAGENET)
BGR_UNIT = dict(channel_order='bgr', mean=0, std=255)


def write_images(folder, count, seed=0):
    folder.mkdir()
    for number, picture in enumerate(pictures(count, seed=seed)):
        cv2.imwrite(str(folder / f'{number}.png'), np.rint(nhwc(picture)[0] * 255))
    (folder / 'list.txt').write_text(''.join(f'{number}.png\n' for number in range(count)))


def image_case(folder, *, calibration=0, make=plain, **sections):
    case = TensorCase.write(folder, make)
    write_images(folder / 'test', 6)
    if calibration:
        write_images(folder / 'calibration', calibration, seed=7)
        case.change(build=dict(do_quantization=True, dataset='calibration/list.txt'))
    return case.change(**sections)


def statuses(stage):
    return {cause['id']: cause['status'] for cause in stage['causes']}


def repaired_settings(outcome):
    return json.loads((outcome.report_dir / 'fixed' / 'rknn.json').read_text())


def contract(result):
    return next(item['text'] for item in result['attachments'] if item['title'] == 'Input contract')


def as_bytes(array):
    return nhwc(np.rint(array)).astype(np.uint8)


def read_samples(case, inputs):
    with open_run(case.folder / 'report') as run:
        built = load_build(run, case.folder / 'model.onnx', case.folder / 'rknn.json')
        return built, FileSamples(run, built, Inputs.find([inputs], built.input_names), []).samples


def test_an_image_is_prepared_by_the_stated_input_and_fed_as_its_own_pixels(tmp_path):
    case = TensorCase.write(tmp_path, plain).change(model_input=dict(BGR_IMAGENET, resize='letterbox'))
    cv2.imwrite(str(tmp_path / 'tall.png'), np.full((64, 24, 3), (10, 20, 30), np.uint8))
    built, (sample,) = read_samples(case, tmp_path / 'tall.png')
    (inputs,), (fed,) = sample.inputs(), built.pixel_feed(sample.inputs())
    assert (sample.placement.resized, sample.placement.offset) == ((12, 32), (0, 0))
    np.testing.assert_allclose(inputs[0, :, 0, 0], (np.array([10, 20, 30]) - IMAGENET['mean']) / IMAGENET['std'], 1e-6)
    assert (fed.dtype, fed[0, 31, 11].tolist(), fed[0, 0, 12].tolist()) == (np.uint8, [10, 20, 30], [114] * 3)


@pytest.mark.parametrize(
    ('stated', 'advice'),
    [
        (dict(channel_ordre='bgr'), "Did you mean 'channel_order'"),
        (dict(channel_order='grb'), "'rgb' or 'bgr'"),
        (dict(mean=[1, 2]), 'has 3 channels'),
        (dict(std=[1, 0, 1]), 'greater than 0'),
        (dict(resize='crop'), "'stretch', 'letterbox', 'letterbox_center' or 'center_crop'"),
    ],
)
def test_a_bad_statement_is_refused_with_advice(stated, advice, tmp_path):
    case = TensorCase.write(tmp_path, plain).change(model_input=stated)
    with pytest.raises(InputError, match=advice):
        read_samples(case, tmp_path / 'input_0.npz')


def test_the_statement_is_no_part_of_what_ties_a_recording_to_its_build(tmp_path):
    case = TensorCase.write(tmp_path, plain)
    before = read_samples(case, tmp_path / 'input_0.npz')[0].digest()
    assert read_samples(case.change(model_input=BGR_UNIT), tmp_path / 'input_0.npz')[0].digest() == before


@pytest.mark.slow
@pytest.mark.parametrize('calibration', [0, 20], ids=['fp16', 'int8'])
def test_a_wrong_mean_and_std_is_proven_alone_and_repaired_in_the_settings(calibration, tmp_path):
    case = image_case(tmp_path, calibration=calibration, model_input=BGR_IMAGENET, config=dict(quant_img_RGB2BGR=True))
    outcome = case.check('--fix', inputs='test')
    assert (outcome.report['verdict'], statuses(outcome.stage)) == ('fail', {'input_mean_std': 'proven'})
    assert not any('assumed' in sentence for sentence in outcome.stage['not_checked'])
    repair, settings = outcome.report['repair'], repaired_settings(outcome)
    assert (outcome.exit_code, repair['applied'], repair['stages'][0]['left_out']) == (0, ['input_mean_std'], [])
    assert (settings['config']['mean_values'], settings['config']['std_values']) == (
        [IMAGENET['mean']],
        [IMAGENET['std']],
    )
    assert settings['model_input'] == BGR_IMAGENET
    assert 'uint8' in contract(repair) and 'BGR' in contract(repair)


@pytest.mark.slow
def test_without_a_statement_the_report_says_what_was_assumed_and_prescribes_no_colours(tmp_path):
    case = image_case(tmp_path)
    outcome = case.check(inputs='test')
    assert any('mean, std and colour order were assumed' in sentence for sentence in outcome.stage['not_checked'])
    assert (outcome.exit_code, 'RGB' in contract(outcome.stage)) == (0, False)
    for number in range(6):
        np.savez(tmp_path / f'fed_{number}.npz', x=cv2.imread(str(tmp_path / 'test' / f'{number}.png'))[None])
    outcome = case.check(inputs='test')
    assert (outcome.exit_code, outcome.stage['causes']) == (3, [])
    assert 'model_input.channel_order' in outcome.stage['reason']
    assert case.change(model_input=dict(channel_order='BGR')).check(inputs='test').exit_code == 0
    assert case.change(model_input=dict(channel_order='rgb')).check(inputs='test').causes() == {'input_channel_order'}


@pytest.mark.slow
@pytest.mark.parametrize('feed', [None, each(as_bytes)], ids=['derived', 'fed'])
def test_a_std_that_a_model_of_plain_pixels_does_not_want_is_dropped(feed, tmp_path):
    samples = [dict(x=np.rint(sample['x'] * 255)) for sample in images()]
    outcome = TensorCase.write(tmp_path, plain, samples, feed=feed).check('--fix')
    assert (outcome.report['verdict'], outcome.causes(), outcome.exit_code) == ('fail', {'input_mean_std'}, 0)
    assert 'std_values' not in repaired_settings(outcome)['config']
    assert 'uint8' in contract(outcome.report['repair'])


@pytest.mark.slow
def test_settings_that_need_impossible_pixels_do_not_pass(tmp_path):
    outcome = TensorCase.write(tmp_path, plain, [dict(x=sample['x'] * 2 - 1) for sample in images()]).check()
    assert (outcome.exit_code, 'no image has' in outcome.stage['reason']) == (3, True)


@pytest.mark.slow
def test_a_missing_std_goes_into_the_settings_and_the_calibration_data_follows(tmp_path):
    options = dict(
        std=None, feed=each(lambda x: as_bytes(x * 255)), calibration=[x / 255 for x in calibration_pixels()]
    )
    outcome = TensorCase.write(tmp_path, plain, **options).check('--fix')
    assert (statuses(outcome.stage), outcome.exit_code) == ({'input_not_normalized': 'proven'}, 0)
    assert repaired_settings(outcome)['config']['std_values'] == [[255] * 3]
    assert outcome.report['repair']['applied'] == ['input_not_normalized']


@pytest.mark.slow
def test_a_program_that_normalises_for_itself_is_right(tmp_path):
    case = TensorCase.write(tmp_path, plain, std=None, feed=each(nhwc)).change(model_input=BGR_UNIT)
    outcome = case.check()
    assert (outcome.exit_code, outcome.stage['causes']) == (0, [])


def colour_blind():
    return Net(lambda net, x: net.head(x.mean(1, keepdim=True)), head=convolution(1, 4))


@pytest.mark.slow
def test_a_wrong_feed_is_named_on_a_pass_too(tmp_path):
    outcome = TensorCase.write(tmp_path, colour_blind, feed=each(lambda x: as_bytes(x[:, ::-1] * 255))).check()
    assert (outcome.exit_code, statuses(outcome.stage)) == (0, {'input_channel_order': 'suspected'})
    assert finding(outcome, 'input_channel_order')['experiment'] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ('calibration', 'as_bgr', 'warned'),
    [(6, True, []), (6, False, ['calibration_channel_order']), (2, True, ['calibration_too_small'])],
)
def test_a_calibration_fault_that_does_no_harm_is_warned_of_and_repaired(calibration, as_bgr, warned, tmp_path):
    sections = dict(model_input=BGR_UNIT, config=dict(quant_img_RGB2BGR=as_bgr))
    outcome = image_case(tmp_path, calibration=calibration, make=colour_blind, **sections).check('--fix', inputs='test')
    assert (outcome.report['verdict'], statuses(outcome.stage)) == ('pass', dict.fromkeys(warned, 'suspected'))
    repair = outcome.report['repair']
    assert (outcome.exit_code, repair['applied'], repair['remaining']) == (0, warned, [])
    assert [stage['causes'] for stage in repair['stages']] == [[]] * len(warned)
