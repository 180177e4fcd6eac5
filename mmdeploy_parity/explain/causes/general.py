"""The causes that any model can have: its feed, its number format, its calibration and its operators."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mmdeploy_parity.explain.causes.base import Cause, MendedByExporting, NoRepair, Repair

if TYPE_CHECKING:
    from mmdeploy_parity.explain.causes.export import ExportedDetector


class FeedCause(Cause):
    """The model is right, and is fed something else than it should be."""

    family = 'feed'
    source = 'the code that calls the model'

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        common = export.deployment.deploy_cfg.backend_config.get('common_config') or {}
        kept = {key: value for key, value in common.items() if key not in ('mean_values', 'std_values')}
        # Without them, mmdeploy puts the model's own mean and std where they belong.
        return Repair({'backend_config.common_config': kept}) if len(kept) < len(common) else super().repair(export)


class Fp16Cause(Cause):
    family = 'fp16'
    source = 'the fp16 number format'
    build_repairs = ('edit for fp16',)


class CalibrationCause(Cause):
    family = 'calibration'
    source = 'the calibration data'
    build_repairs = ('recalibrate',)

    def repair(self, export: ExportedDetector) -> Repair:
        return Repair(calibration='corrected')


class InputNormalizedTwice(FeedCause):
    id = 'input_normalized_twice'
    summary = 'The input is normalised twice'
    description = 'The input is normalised before the call, although the model or its RKNN settings do that.'
    advice = 'Feed raw values, and leave the normalisation to the model or to its mean_values and std_values.'


class InputNotNormalized(FeedCause):
    id = 'input_not_normalized'
    summary = 'The input is not normalised'
    description = 'Neither the caller nor the RKNN settings apply all of the normalisation that the model expects.'
    advice = 'Put the normalisation into mean_values and std_values, or apply it before the call.'


class InputMeanStd(FeedCause):
    id = 'input_mean_std'
    summary = "The mean or std is not the model's own"
    description = "The toolkit's mean_values or std_values are not what the model was trained on."
    source = 'the RKNN settings'
    advice = "Set them to the model's own, on a scale of 0 to 255, and go on feeding the pixels as they are."


class InputDtype(FeedCause):
    id = 'input_dtype'
    summary = "The input's bytes are declared as another type"
    description = 'The right bytes are declared as another type, such as uint8 as int8.'
    advice = 'Pass the bytes as the type that they have. Pixels are uint8 (RKNN_TENSOR_UINT8), even for an int8 model.'


class InputChannelOrder(FeedCause):
    id = 'input_channel_order'
    summary = 'The colour channels are reversed'
    description = 'The colour channels arrive in reverse order: BGR for RGB, or RGB for BGR.'
    advice = 'Reverse the channels before the call. OpenCV reads BGR, and quant_img_RGB2BGR has no effect on inference.'


class InputLayout(FeedCause):
    id = 'input_layout'
    summary = 'The input is read in another layout'
    description = "The input's memory is in one layout and is read as another, such as NCHW as NHWC."
    advice = 'Transpose the array (reshaping does not move its values), and name its layout in data_format.'


class InputOrder(FeedCause):
    id = 'input_order'
    summary = 'The inputs are passed in another order'
    description = 'The inputs are passed in another order than the model declares.'
    advice = "Pass the inputs in the order of the model's input list. The runtime ignores their names."


class OutputOrder(MendedByExporting):
    id = 'output_order'
    summary = 'The outputs come in another order'
    family = 'outputs'
    description = 'The converted model returns the right outputs in another order than they are read in.'
    source = "the converted model's list of outputs"
    advice = 'List the outputs in the order in which they are read, or read them in the order of the converted model.'


class Fp16Overflow(Fp16Cause):
    id = 'fp16_overflow'
    summary = 'A value is too large for fp16'
    description = 'A tensor exceeds 65504, the largest fp16 number. What follows is NaN, or finite and wrong.'
    advice = 'Scale the values down before this operation and up after it, or compute this part on the host in fp32.'


class Fp16Underflow(Fp16Cause):
    id = 'fp16_underflow'
    summary = 'A value is too small for fp16'
    sign = 'weak'
    description = 'A value too small for fp16, such as a guard of 1e-12 against division by zero, rounds away.'
    advice = 'Raise the guard to 1e-4 or so, or scale the values up: fp16 loses digits below 6e-5 and ends at 6e-8.'


class Fp16Cancellation(Fp16Cause):
    id = 'fp16_cancellation'
    summary = 'A subtraction leaves mostly fp16 rounding error'
    sign = 'weak'
    description = 'Two nearly equal terms are subtracted, so the result is mostly their fp16 rounding error.'
    advice = 'Subtract first and multiply after, as in mean((a - mean(a)) * (b - mean(b))), or do this on the host.'


class SelectionTies(Cause):
    id = 'selection_ties'
    summary = 'Rounding changes a pick among near ties'
    family = 'fp16'
    sign = 'weak'
    description = 'TopK or ArgMax picks among nearly equal values, and rounding makes it pick others.'
    source = 'the fp16 number format'
    advice = 'No operator is wrong, and either pick is as good. Accept it, or judge the result by its task.'


class SharedQuantScale(Cause):
    id = 'shared_quant_scale'
    summary = 'Large and small values share one int8 scale'
    family = 'quantisation'
    sign = 'strong'
    build_repairs = ('search',)
    description = 'Values of unlike range share one int8 scale, so the small ones are rounded away.'
    source = 'int8 quantisation, which has one scale for each tensor'
    advice = 'Keep the joined tensors in fp16, end the model before they are joined, or bring the parts to one range.'


class CalibrationTooSmall(CalibrationCause):
    id = 'calibration_too_small'
    summary = 'Calibration saw too few samples'
    spends_samples = True
    description = 'Calibration saw too few samples to learn the ranges that other inputs reach.'
    advice = 'Calibrate on 20 to 200 varied samples like those that the model will see.'

    def repair(self, export: ExportedDetector) -> Repair:
        return Repair(calibration='enlarged')


class CalibrationRangeMismatch(CalibrationCause):
    id = 'calibration_range_mismatch'
    summary = 'The calibration data has another range'
    sign = 'strong'
    description = 'The calibration data has another range of values than the inputs at inference.'
    advice = 'Store calibration data as it is fed to inference: before mean_values and std_values, which apply to both.'


class CalibrationChannelOrder(CalibrationCause):
    id = 'calibration_channel_order'
    summary = 'Calibration saw reversed colours'
    description = 'Calibration saw the colour channels in the opposite order to inference.'
    source = 'the toolkit, which reads image files as RGB and .npy files as they are'
    advice = 'For a model that takes BGR, set quant_img_RGB2BGR=True, or calibrate on .npy files of its real inputs.'


class QuantSensitiveLayer(Cause):
    id = 'quant_sensitive_layer'
    summary = 'A few layers carry most of the int8 error'
    family = 'quantisation'
    build_repairs = ('search',)
    description = 'A few layers carry most of the int8 error.'
    source = 'int8 quantisation'
    advice = 'Let --fix give their channels a like range, or keep these tensors in fp16 with hybrid quantisation.'


class QuantDiffuseError(Cause):
    id = 'quant_diffuse_error'
    summary = 'int8 rounding adds up over many layers'
    family = 'quantisation'
    build_repairs = ('search',)
    description = 'The rounding of int8 adds up over many layers. No setting, calibration fault or few layers cause it.'
    source = 'int8 quantisation'
    advice = 'Build in fp16, let --fix search within int8, or train with quantisation in the loop.'


class OperatorMismatch(MendedByExporting):
    id = 'operator_mismatch'
    summary = 'One operator gives another result'
    family = 'operator'
    description = 'One operator of the converted model gives another result, even on correct inputs.'
    source = 'the exporter, the converter or the runtime'
    advice = 'Express this operation with other operators or attributes, and report the fault to its maintainers.'
