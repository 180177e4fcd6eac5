"""The repairs of a file that serves fewer sizes than the model does, or that dynamic sizes keep from being made."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmdeploy_parity.explain.causes.base import Cause, NoRepair, Repair
from mmdeploy_parity.explain.causes.codebase import ExportedModel, any_size, restoring
from mmdeploy_parity.explain.causes.fixed_shape import FixedInputShape
from mmdeploy_parity.explain.causes.graph import BatchCrosstalk, TracedShapeConstant

# The modules that `restore.sizes` keeps dynamic, by their package and name.
_RESTORED = {('torch', 'MultiheadAttention'), ('mmseg', 'Upsample'), ('mmseg', 'ISAHead')}


class KernelShapeUnknown(Cause):
    id = 'kernel_shape_unknown'
    summary = 'A computed kernel has no fixed shape'
    description = (
        "The model computes a convolution's kernel from its input, as DMNet does. With dynamic axes torch cannot tell "
        "that kernel's shape, and does not export it."
    )
    source = 'torch.onnx.export'
    advice = "Run with --fix, which fixes the kernel's shape, or export with no dynamic axes."
    crash_message = 'convolution for kernel of unknown shape'

    def repair(self, export: ExportedModel) -> Repair:
        changes = {**one_image_at_a_time(export), 'codebase_config.restore.kernels': True}
        return restoring(export, 'The file takes one image at a time, since each has its own kernel.', changes)


class CeilModeRefused(Cause):
    id = 'ceil_mode_refused'
    summary = 'Max pooling with ceil_mode does not load'
    description = (
        'At some sizes torch exports max pooling with ceil_mode, as in ICNet, with a padding as wide as the kernel. '
        'ONNX Runtime refuses that file.'
    )
    source = 'torch.onnx.export'
    advice = 'Run with --fix, which pools the same cells without ceil_mode.'
    crash_message = 'pads[dim] < kernel_shape[dim]'

    def repair(self, export: ExportedModel) -> Repair:
        return restoring(export, '', {'codebase_config.restore.ceil_mode': True})


# The causes that torch or ONNX Runtime names in the message of a crash.
NAMED_IN_CRASHES: tuple[KernelShapeUnknown | CeilModeRefused, ...] = KernelShapeUnknown(), CeilModeRefused()


def one_image_at_a_time(export: ExportedModel) -> Mapping[str, Any]:
    """Return the changes of the deploy config that take the batch axis away."""
    repair = BatchCrosstalk().repair(export)  # type: ignore[arg-type]
    return repair.deploy_cfg if isinstance(repair, Repair) else {}


def size_repairs(export: ExportedModel) -> dict[str, Repair | NoRepair]:
    return {FixedInputShape.id: with_dynamic_axes(export), TracedShapeConstant.id: _with_dynamic_modules(export)}


def with_dynamic_axes(export: ExportedModel) -> Repair | NoRepair:
    if export.deployment.backend != 'onnxruntime':
        return NoRepair(f'Only dynamic axes would mend it. On {export.deployment.backend}, test at input_shape.')
    changes = any_size(export, outputs_too=export.codebase.kind == 'segmentation')
    return Repair(changes, price="The file's height and width are no longer fixed.")


def _with_dynamic_modules(export: ExportedModel) -> Repair | NoRepair:
    kinds = {kind for module in export.model.modules() for kind in type(module).__mro__}
    names = {(kind.__module__.partition('.')[0], kind.__name__) for kind in kinds}
    if export.restores('sizes') or not names & _RESTORED:
        return NoRepair(TracedShapeConstant.advice)
    return restoring(export, '', {'codebase_config.restore.sizes': True})
