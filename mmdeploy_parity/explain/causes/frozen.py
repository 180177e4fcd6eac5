"""What a trace freezes: it records one call of a module, and keeps all that Python decided during it."""

from __future__ import annotations

from mmdeploy_parity.explain.causes.base import Cause, MendedByExporting

_TRACE = 'the trace that torch.onnx.export takes'


class MendedByAnotherExport(Cause):
    """Every plain trace has it. Whether another way of exporting is rid of it depends on the module's code."""

    source = _TRACE


class ExportedInTrainMode(MendedByExporting):
    id = 'exported_in_train_mode'
    summary = 'The file was exported in train mode'
    description = (
        "The file computes what the model does in training: a batch norm takes the input's own statistics, dropout is "
        'on, or code takes its training branch.'
    )
    source = 'the mode that the model was in when it was exported'
    advice = 'Call eval() before the export, and leave out the argument training.'


class TracedStateConstant(Cause):
    id = 'traced_state_constant'
    summary = 'The export froze state kept between calls'
    description = (
        'The module remembers something from one call to the next. The file holds that as a constant, and starts '
        'from it on every call.'
    )
    source = _TRACE
    advice = 'Make that state an argument and a result of forward, and let your program carry it from call to call.'


class TracedBranch(MendedByAnotherExport):
    id = 'traced_branch'
    summary = 'The export froze a branch on the data'
    description = (
        "An if depends on the input's values, and the file always takes the side that the export's example took."
    )
    advice = 'Compute both sides and choose with torch.where, or compile that module with torch.jit.script.'


class TracedLoop(MendedByAnotherExport):
    id = 'traced_loop'
    summary = "The export froze a loop's length"
    description = "A loop's length depends on the input's values, and the file always has that of the export's example."
    advice = 'Use tensor operations or a fixed number of masked steps, or compile that module with torch.jit.script.'


class TracedValueConstant(MendedByAnotherExport):
    id = 'traced_value_constant'
    summary = 'The export froze a number from the data'
    description = (
        "A value that depends on the input left PyTorch's tensors, as by .item(), .numpy() or .data. The file holds "
        "the one from the export's example."
    )
    advice = "Keep the value a tensor, and compute with torch's functions: no .item(), float(), .numpy() or .data."


class InplaceWriteLost(MendedByAnotherExport):
    id = 'inplace_write_lost'
    summary = 'The export lost an in-place write'
    description = (
        'A write in place changes another tensor too, through a view or .data. In the file that other tensor keeps '
        'its old values.'
    )
    advice = 'Assign to the tensor itself, as in y[:, 0] = value, or build a new one with torch.cat or torch.where.'
