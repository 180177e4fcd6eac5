"""Judge an ONNX export against PyTorch, tensor by tensor. Needs torch, but no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from mmdeploy_parity.explain.tensor_export import TracedModel, explain_export
from mmdeploy_parity.results.report import StageResult
from mmdeploy_parity.runners.onnx import graph_precision
from mmdeploy_parity.settings import Step
from mmdeploy_parity.stages.tensor_judge import Outputs, TensorJudge


def export_stage(
    judge: TensorJudge,
    model: TracedModel,
    outputs: Outputs,
    after: Step = 'torch2onnx',
    context: Callable[[], AbstractContextManager] = nullcontext,
) -> tuple[StageResult, TensorJudge]:
    """Return the result, and the judge for later stages, whose reference imitates the accepted causes.

    Args:
        context: What must be active while the PyTorch model runs.
    """
    precision = graph_precision(model.graph)
    result = judge.stage(after, 'onnxruntime', precision, outputs)
    if result.causes:
        return result, judge.in_order_of(outputs) if result.causes[0].status == 'accepted' else judge
    if result.verdict != 'fail' or precision != 'fp32' or not judge.explains:
        return result, judge
    try:
        with judge.run.terminal.step('Tracing the layers'), context():
            explanation = explain_export(
                model, lambda reference: judge.against(reference, precision)(outputs), judge.settings.accept
            )
    except Exception as error:
        result.notes.append(f'The layers could not be traced. {judge.run.explain_error(error)}')
        return result, judge
    if explanation.reference:
        judge = replace(judge, reference=explanation.reference)
        result = judge.stage(after, 'onnxruntime', precision, outputs)
    result.causes, result.layers, result.unexplained = explanation.findings, explanation.layers, explanation.unexplained
    return result, judge
