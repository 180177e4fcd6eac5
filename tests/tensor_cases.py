"""Small seeded models with one fault each, and running the tensors command on them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from examples.similarity import convolution, pictures
from tests.zoo import Outcome, run

IMAGENET = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375])


class Net(nn.Module):
    """Named layers, and a function of the module and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def op(function):
    return Net(lambda _, *inputs: function(*inputs))


def body(gain=1.0):
    return nn.Sequential(convolution(3, 8, gain=gain), nn.ReLU(), convolution(8, 8, gain=gain, stride=2), nn.ReLU())


def chain(gain=1.0, **layers):
    return Net(lambda net, x: nn.Sequential(*net.children()).forward(x), body=body(gain), **layers)


def plain():
    return chain(head=convolution(8, 4))


def two_way():
    return Net(lambda net, x, y: (net.left(x), net.right(y)), left=plain(), right=plain())


def fused_head():
    """Scores after the box, on the last axis."""

    def forward(net, x):
        x = net.body(x)
        box, score = (head(x).sigmoid().flatten(2).transpose(1, 2) for head in (net.box, net.score))
        return net.join(box * 416, score)

    join = op(lambda *parts: torch.cat(parts, 2))
    return Net(forward, body=body(), box=convolution(8, 4), score=convolution(8, 5), join=join)


def outlier_channel():
    """One channel of a middle layer is huge, and the next layer undoes that."""
    net = chain(middle=convolution(8, 8), after=convolution(8, 8), act=nn.ReLU(), head=convolution(8, 4))
    net.middle.weight.data[0] *= 200
    net.after.weight.data[:, 0] /= 200
    return net


def miscounted_pool():
    """The toolkit and ONNX Runtime count the cells of this pool's last window differently."""
    return chain(pool=CeilPool(), head=convolution(8, 4))


class CeilPool(nn.Module):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return nn.functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True)

        @staticmethod
        def symbolic(graph, x):
            sizes = dict(kernel_shape_i=[3, 3], strides_i=[2, 2], pads_i=[1] * 4)
            return graph.op('AveragePool', x, ceil_mode_i=1, count_include_pad_i=1, **sizes)

    def forward(self, x):
        return self.Function.apply(x)


def nhwc(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1))


def images(count=3, seed=0):
    return [dict(x=picture) for picture in pictures(count, seed=seed)]


def calibration_pixels(count=6):
    return [picture * 255 for picture in pictures(count, seed=7)]


def seeded(make):
    torch.manual_seed(0)
    return make().eval()


def export(module, sample, file, **options):
    arguments = tuple(map(torch.from_numpy, sample.values()))
    torch.onnx.export(module, arguments, str(file), input_names=list(sample), opset_version=13, **options)
    return file


@dataclass
class TensorCase:
    folder: Path

    @classmethod
    def write(
        cls,
        folder,
        make,
        samples=None,
        *,
        feed=None,
        calibration=(),
        mean=(0, 0, 0),
        std=(255, 255, 255),
        chip='rk3588',
    ):
        """Write a model, its settings and its samples. ``feed`` makes what the application passes from a sample."""
        folder.mkdir(parents=True, exist_ok=True)
        samples = samples or images()
        export(seeded(make), samples[0], folder / 'model.onnx')
        config = dict(target_platform=chip)
        if std:
            config.update(mean_values=[mean] * len(samples[0]), std_values=[std] * len(samples[0]))
        settings = dict(config=config, build=dict(do_quantization=bool(calibration)))
        if calibration:
            for number, array in enumerate(calibration):
                np.save(folder / f'calibration_{number}.npy', array.astype(np.float32))
            (folder / 'dataset.txt').write_text(''.join(f'calibration_{n}.npy\n' for n in range(len(calibration))))
            settings['build']['dataset'] = 'dataset.txt'
        (folder / 'rknn.json').write_text(json.dumps(settings))
        for number, sample in enumerate(samples):
            np.savez(folder / f'input_{number}.npz', **sample)
            if feed:
                np.savez(folder / f'fed_{number}.npz', **feed(sample))
        return cls(folder)

    def change(self, **sections):
        """Add keys to sections of the settings."""
        settings = json.loads((self.folder / 'rknn.json').read_text())
        for name, values in sections.items():
            settings.setdefault(name, {}).update(values)
        (self.folder / 'rknn.json').write_text(json.dumps(settings))
        return self

    def arguments(self, *flags, settings='rknn.json', inputs='input_*.npz'):
        fed = sorted(self.folder.glob('fed_*.npz'))
        files = [self.folder / 'model.onnx', '--inputs', self.folder / inputs, '--rknn', self.folder / settings]
        return ['tensors', *files, *(['--fed', *fed] if fed else []), '--report-dir', self.folder / 'report', *flags]

    def check(self, *flags, **files):
        return Outcome(run(*self.arguments(*flags, **files)), self.folder / 'report')


def each(function):
    """Return a feed that treats every input alike."""
    return lambda sample: {name: function(array) for name, array in sample.items()}


def finding(outcome, cause):
    return next(found for found in outcome.stage['causes'] if found['id'] == cause)


def without_packages(*others):
    """Return Python that makes the OpenMMLab packages, and any others, impossible to import."""
    names = ['mmcv', 'mmdeploy', 'mmdet', 'mmengine', *others]
    return f'import sys; sys.modules.update(dict.fromkeys({names}))\n'
