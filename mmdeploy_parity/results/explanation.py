"""Where a gap starts and why."""

from __future__ import annotations

from typing import Annotated, Literal, Optional, Union

from pydantic import Field

from mmdeploy_parity.results.base import Result, Verdict
from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.results.tasks import TaskSummary
from mmdeploy_parity.results.tensors import TensorSummary

Summary = Annotated[Union[DetectionSummary, TensorSummary, TaskSummary], Field(discriminator='kind')]
Status = Literal['proven', 'suspected', 'accepted']

# The titles of the attachments that show a program how to call the model, with the most useful first.
PROGRAM_CODE = ('Calling code, from an image file', 'Calling code')
# The title of the one that holds the traceback of a script that has failed.
SCRIPT_ENDING = 'The last that it printed'


class Experiment(Result):
    """The two measurements that prove a cause.

    Attributes:
        method: What was changed between them, in a sentence.
        gap_with: The gap while this cause is at work, with all other causes accounted for.
        gap_without: The gap once this one is accounted for too.
    """

    method: str
    gap_with: Summary
    gap_without: Summary


class Finding(Result):
    """A cause of a stage's gap.

    Attributes:
        status: ``proven`` by an experiment, only ``suspected``, or ``accepted`` by the user.
        where: The PyTorch module or the tensor at which it acts.
        summary: What happens, in a few words.
        loss: The share of the results that it harms by itself, where that was measured.
        in_program: Whether it lies in the user's program, so that the model needs no change for it.
        source: Where the behaviour comes from, such as a file of mmdeploy.
        evidence: What was seen in this run, beyond the experiment's figures.
        can_fix: Whether ``--fix`` has a repair for it in this conversion.
        can_accept: Whether the reference can take it on. It cannot where the model gives no result.
    """

    id: str
    status: Status
    where: str
    loss: Optional[float] = None
    summary: str = ''
    description: str = ''
    source: str = ''
    advice: str = ''
    evidence: str = ''
    experiment: Optional[Experiment] = None
    can_fix: bool = True
    can_accept: bool = True
    in_program: bool = False


class LayerError(Result):
    """The relative L2 error of one inner tensor, the largest over the traced samples.

    Attributes:
        module: The PyTorch module that computes the tensor.
        node: The ONNX node that does.
        accumulated: The error in a run from the model's input. None where it is not finite or cannot be measured.
        own: The error when the layer is given correct inputs.
    """

    module: str
    node: str
    accumulated: Optional[float] = None
    own: Optional[float] = None
    departs: bool = False


class LadderStep(Result):
    """What one step between PyTorch and the converted model adds to the gap.

    Attributes:
        places: The settings, functions or layers within the step that bring its gap.
    """

    step: str
    differs: bool
    gap: Optional[Summary] = None
    places: list[str] = []


class Probe(Result):
    """A check on an input that was derived from the user's, to reach what theirs would hide."""

    name: str
    verdict: Verdict
    reason: str
    summary: Optional[Summary] = None


class Attachment(Result):
    """Something to hand on: text such as calling code, or a file, by its path relative to the report.

    Attributes:
        is_handout: Whether it tells how to call or test the model that ships, so that a repair's result repeats it.
    """

    title: str
    text: str = ''
    path: Optional[str] = None
    is_handout: bool = False

    def as_handout(self) -> Attachment:
        return self.model_copy(update=dict(is_handout=True))

    @property
    def is_script(self) -> bool:
        return (self.path or '').endswith('.py')
