"""Causes that lie in the exported file itself. Tracing and probing find them; no config foretells them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from mmdeploy_parity.explain.causes.base import Cause, MendedByExporting, NoRepair, Repair

if TYPE_CHECKING:
    from mmdeploy_parity.explain.causes.export import ExportedDetector


class CheckpointMismatch(MendedByExporting):
    id = 'checkpoint_mismatch'
    summary = 'The file holds other weights than PyTorch'
    description = (
        'The converted model holds other weights than the PyTorch model: it was exported from another checkpoint, or '
        'the checkpoint lacks weights, which each copy of the model then draws at random.'
    )
    source = 'the checkpoint'
    advice = 'Convert again from the checkpoint that you compare with, and make sure that all its weights load.'


class ModuleMissing(MendedByExporting):
    id = 'module_missing'
    summary = "The file lacks one of the model's modules"
    description = "The file lacks one of the PyTorch model's modules, such as a last Sigmoid."
    source = 'the model as it was when it was exported'
    advice = 'Export the model as it is now, or apply that module to the outputs in your program.'


class TracedShapeConstant(Cause):
    id = 'traced_shape_constant'
    summary = 'The export froze a size as a constant'
    description = (
        'A size was a Python number when the model was traced, so the graph holds it as a constant. The model is right '
        "only at the export image's size."
    )
    source = 'the trace that torch.onnx.export takes'
    advice = 'Look for int(), .item() or an if on a shape in that module, or export with a fixed input_shape.'


class OpsetUnsupported(Cause):
    id = 'opset_unsupported'
    summary = "The RKNN toolkit refuses the file's opset"
    description = 'The file was exported at a higher opset than the RKNN toolkit takes, which is 19 for version 2.5.0.'
    source = "the exporter's default opset"
    advice = 'Run with --fix, which lowers it and compares the outputs, or export again with a lower opset.'


class OperatorUnsupported(Cause):
    id = 'operator_unsupported'
    summary = 'ONNX Runtime lacks one of the operators'
    description = "The file holds an operator that neither ONNX Runtime nor mmdeploy's library for it has."
    source = "mmdeploy's symbolic functions, or torch's"
    advice = 'For a deformable convolution, run with --fix. Otherwise replace that module, or use another backend.'

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        deployment = export.deployment
        bases = {base.__name__ for module in export.model.modules() for base in type(module).__mro__}
        if 'DeformConv2d' not in bases or deployment.deploy_cfg.codebase_config.get('standard_deform_conv'):
            return NoRepair('Replace that module with one of standard operators, or convert for another backend.')
        opset = max(16, deployment.ir_config.get('opset_version', 11))  # The first with GridSample.
        return Repair({'codebase_config.standard_deform_conv': True, f'{deployment.ir_section}.opset_version': opset})


class BatchCrosstalk(Cause):
    id = 'batch_crosstalk'
    summary = 'An image gets other results in a batch'
    description = 'The model has a batch axis, but an image gets other results in a batch than it gets alone.'
    description_of_crash = 'The model has a batch axis, but it crashes on more than one image.'
    source = 'the trace that torch.onnx.export takes'
    advice = 'Run one image at a time, and take axis 0 out of dynamic_axes so that nobody does otherwise.'

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        axes = export.deployment.ir_config.get('dynamic_axes')
        if not isinstance(axes, Mapping):
            return super().repair(export)
        single = {name: {axis: label for axis, label in named.items() if axis} for name, named in axes.items()}
        return Repair({f'{export.deployment.ir_section}.dynamic_axes': single})
