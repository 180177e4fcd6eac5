"""Put given results through `check_task`."""

import numpy as np

from mmdeploy_parity.drivers.own import check_task
from mmdeploy_parity.runtimes.own import Runtime
from mmdeploy_parity.tasks.own import Task


class Given(Task):
    """A sample is its input and the reference's arrays."""

    def __init__(self, kind, form, decode):
        self.kind, self._form, self._decode = kind, form, decode

    def reference(self, sample):
        return self._form(sample[1])

    def feed(self, sample):
        return [sample[0]]

    def decode(self, sample, outputs):
        return self._decode(sample[1], outputs[0])


class Replay(Runtime):
    """Gives each input the outputs that were listed for it, and any other input itself."""

    def __init__(self, precision, inputs, outputs):
        self.precision = precision
        self._outputs = {given.tobytes(): np.asarray(output) for given, output in zip(inputs, outputs)}

    def run(self, inputs):
        return [self._outputs.get(inputs[0].tobytes(), inputs[0])]


def unlike_inputs(count):
    return np.random.default_rng(0).normal(size=(count, 8))


def check(folder, kind, reference, converted, precision='fp32', *, form=None, decode=None, inputs=None, **tolerance):
    """Return the stage. ``form`` shapes both sides, and ``decode(reference, output)`` may stand for it on one."""
    form = form or (lambda result: result)
    inputs = unlike_inputs(len(reference)) if inputs is None else inputs
    task = Given(kind, form, decode or (lambda _, output: form(output)))
    runtime = Replay(precision, inputs, converted)
    return check_task(task, runtime, zip(inputs, reference), tolerance=tolerance, report_dir=folder).stages[0]
