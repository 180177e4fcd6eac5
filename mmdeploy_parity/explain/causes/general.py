"""The causes that any model can have: its feed, its number format, its calibration and its operators."""

from __future__ import annotations

from collections.abc import Iterable

from mmdeploy_parity.errors import InputError, suggest
from mmdeploy_parity.explain.causes.base import Cause

_APPLICATION = 'the code that calls the model'
_FP16 = 'the fp16 number format'
_CALIBRATION = 'the calibration data'


class InputNormalizedTwice(Cause):
    id = 'input_normalized_twice'
    description = 'The input is normalised before the call, and again by mean_values and std_values inside the model.'
    source = _APPLICATION
    advice = 'Feed raw values and leave the normalisation to the model, or remove mean_values and std_values.'


class InputNotNormalized(Cause):
    id = 'input_not_normalized'
    description = 'Neither the caller nor the RKNN settings apply all of the normalisation that the model expects.'
    source = _APPLICATION
    advice = 'Put the normalisation into mean_values and std_values, or apply it before the call.'


class InputChannelOrder(Cause):
    id = 'input_channel_order'
    description = 'The colour channels arrive in reverse order: BGR for RGB, or RGB for BGR.'
    source = _APPLICATION
    advice = 'Reverse the channels before the call. OpenCV reads BGR, and quant_img_RGB2BGR has no effect on inference.'


class InputLayout(Cause):
    id = 'input_layout'
    description = "The input's memory is in one layout and is read as another, such as NCHW as NHWC."
    source = _APPLICATION
    advice = 'Transpose the array (reshaping does not move its values), and name its layout in data_format.'


class InputOrder(Cause):
    id = 'input_order'
    description = 'The inputs are passed in another order than the model declares.'
    source = _APPLICATION
    advice = "Pass the inputs in the order of the model's input list. The runtime ignores their names."


class OutputOrder(Cause):
    id = 'output_order'
    description = 'The converted model returns the right outputs in another order than they are read in.'
    source = "the converted model's list of outputs"
    advice = 'List the outputs in the order in which they are read, or read them in the order of the converted model.'


class Fp16Overflow(Cause):
    id = 'fp16_overflow'
    description = 'A tensor exceeds 65504, the largest fp16 number. What follows is NaN, or finite and wrong.'
    source = _FP16
    advice = 'Scale the values down before this operation and up after it, or compute this part on the host in fp32.'


class Fp16Underflow(Cause):
    id = 'fp16_underflow'
    description = 'A value too small for fp16, such as a guard of 1e-12 against division by zero, rounds away.'
    source = _FP16
    advice = 'Raise the guard to 1e-4 or so, or scale the values up: fp16 loses digits below 6e-5 and ends at 6e-8.'


class Fp16Cancellation(Cause):
    id = 'fp16_cancellation'
    description = 'Two nearly equal terms are subtracted, so the result is mostly their fp16 rounding error.'
    source = _FP16
    advice = 'Subtract first and multiply after, as in mean((a - mean(a)) * (b - mean(b))), or do this on the host.'


class SharedQuantScale(Cause):
    id = 'shared_quant_scale'
    description = 'Values of unlike range share one int8 scale, so the small ones are rounded away.'
    source = 'int8 quantisation, which has one scale for each tensor'
    advice = 'Make the parts separate outputs and join them on the host, or bring them to one range before joining.'


class CalibrationTooSmall(Cause):
    id = 'calibration_too_small'
    description = 'Calibration saw too few samples to learn the ranges that other inputs reach.'
    source = _CALIBRATION
    advice = 'Calibrate on 20 to 200 varied samples like those that the model will see.'


class CalibrationRangeMismatch(Cause):
    id = 'calibration_range_mismatch'
    description = 'The calibration data has another range of values than the inputs at inference.'
    source = _CALIBRATION
    advice = 'Store calibration data as it is fed to inference: before mean_values and std_values, which apply to both.'


class CalibrationChannelOrder(Cause):
    id = 'calibration_channel_order'
    description = 'Calibration saw the colour channels in the opposite order to inference.'
    source = 'the toolkit, which reads image files as RGB and .npy files as they are'
    advice = 'For a model that takes BGR, set quant_img_RGB2BGR=True, or calibrate on .npy files of its real inputs.'


class QuantSensitiveLayer(Cause):
    id = 'quant_sensitive_layer'
    description = 'A few layers carry most of the int8 error.'
    source = 'int8 quantisation'
    advice = 'Keep these tensors in fp16 with hybrid quantisation.'


class OperatorMismatch(Cause):
    id = 'operator_mismatch'
    description = 'One operator of the converted model gives another result, even on correct inputs.'
    source = 'the exporter, the converter or the runtime'
    advice = 'Express this operation with other operators or attributes, and report the fault to its maintainers.'


RKNN_CAUSES: tuple[type[Cause], ...] = (
    InputNormalizedTwice,
    InputNotNormalized,
    InputChannelOrder,
    InputLayout,
    InputOrder,
    OutputOrder,
    Fp16Overflow,
    Fp16Underflow,
    Fp16Cancellation,
    SharedQuantScale,
    CalibrationTooSmall,
    CalibrationRangeMismatch,
    CalibrationChannelOrder,
    QuantSensitiveLayer,
    OperatorMismatch,
)


def check_ids(ids: Iterable[str], *, also: Iterable[str] = ()) -> None:
    """Refuse an accepted id that is none of these causes, nor one of ``also``."""
    known = [*(cause.id for cause in RKNN_CAUSES), *also]
    for cause_id in ids:
        if cause_id not in known:
            raise InputError(f'accept: there is no cause {cause_id!r} for tensors. {suggest(cause_id, known)}')
