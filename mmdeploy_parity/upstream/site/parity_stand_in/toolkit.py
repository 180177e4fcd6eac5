"""The classes of rknn-toolkit2 and rknn-toolkit-lite2, with their signatures. The check serves every call."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from .link import ask

# The keyword arguments of config that may also be given by position.
_CONFIG = (
    *('mean_values', 'std_values', 'quantized_dtype', 'quantized_algorithm', 'quantized_method'),
    *('quantized_hybrid_level', 'target_platform', 'quant_img_RGB2BGR', 'float_dtype', 'optimization_level'),
)


class _Runtime:
    """What the two packages have in common."""

    NPU_CORE_AUTO, NPU_CORE_0, NPU_CORE_1, NPU_CORE_2 = 0, 1, 2, 4
    NPU_CORE_0_1, NPU_CORE_0_1_2, NPU_CORE_ALL = 3, 7, 0xFFFF

    def __init__(self, verbose: Any = False, verbose_file: Any = None):
        self.verbose = verbose
        self._handle = os.urandom(8).hex()
        self._frames = 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith('_'):
            raise AttributeError(name)
        return lambda *_, **__: self._ask('unserved', name=name)

    def list_devices(self) -> tuple[list, list]:
        return [], []

    def get_sdk_version(self) -> str:
        return 'The RKNN simulator, behind the stand-in of mmdeploy-parity'

    def release(self) -> None:
        self._ask('release')

    def _ask(self, call: str, /, **arguments: Any) -> Any:
        return ask(call, handle=self._handle, **arguments)[0]

    def _infer(self, inputs: Any, get_frame_id: bool, **options: Any) -> list | None:
        import numpy as np

        arrays = [np.asarray(array) for array in (inputs if isinstance(inputs, (list, tuple)) else [inputs])]
        if any(array.dtype.kind not in 'biuf' for array in arrays):
            arrays = []
        succeeded, outputs = ask('inference', arrays, handle=self._handle, **options)
        self._frames += 1
        return [*outputs, *[self._frames] * bool(get_frame_id)] if succeeded else None


class RKNN(_Runtime):
    def config(self, *values: Any, **settings: Any) -> int:
        if len(values) > len(_CONFIG):
            return self._ask('unserved', name='config with so many arguments by position')
        return self._ask('config', settings={**dict(zip(_CONFIG, values)), **settings})

    def load_onnx(
        self,
        model: Any,
        inputs: Any = None,
        input_size_list: Any = None,
        input_initial_val: Any = None,
        outputs: Any = None,
    ) -> int:
        if input_initial_val is not None:
            return self._ask('unserved', name='load_onnx with input_initial_val')
        settings = dict(inputs=inputs, input_size_list=input_size_list, outputs=outputs)
        return self._ask('load_onnx', model=model, settings=settings)

    def build(
        self,
        do_quantization: Any = True,
        dataset: Any = None,
        rknn_batch_size: Any = None,
        auto_hybrid: Any = False,
        **others: Any,
    ) -> int:
        settings = dict(do_quantization=do_quantization, dataset=dataset, rknn_batch_size=rknn_batch_size)
        return self._ask('build', settings=dict(settings, auto_hybrid=auto_hybrid or None, **others))

    def hybrid_quantization_step1(
        self,
        dataset: Any = 'dataset.txt',
        rknn_batch_size: Any = None,
        proposal: bool = False,
        proposal_dataset_size: int = 1,
        custom_hybrid: Any = None,
    ) -> int:
        settings = dict(do_quantization=True, dataset=dataset, rknn_batch_size=rknn_batch_size)
        options = dict(proposal=proposal, proposal_dataset_size=proposal_dataset_size) if proposal else {}
        if custom_hybrid:
            options['custom_hybrid'] = custom_hybrid
        return self._ask('hybrid_quantization_step1', settings=settings, options=options)

    def hybrid_quantization_step2(self, model_input: Any, data_input: Any, model_quantization_cfg: Any) -> int:
        return self._ask('hybrid_quantization_step2', model=model_input, data=data_input, plan=model_quantization_cfg)

    def export_rknn(self, export_path: Any, **others: Any) -> int:
        if any(others.values()):
            return self._ask('unserved', name=f'export_rknn with {", ".join(others)}')
        return self._ask('export_rknn', path=export_path)

    def load_rknn(self, path: Any) -> int:
        return self._ask('load_rknn', path=path)

    def accuracy_analysis(
        self, inputs: Any, output_dir: Any = './snapshot', target: Any = None, device_id: Any = None
    ) -> int:
        return self._ask('accuracy_analysis', inputs=inputs, output_dir=output_dir)

    def init_runtime(
        self,
        target: Any = None,
        device_id: Any = None,
        perf_debug: bool = False,
        eval_mem: bool = False,
        async_mode: bool = False,
        core_mask: int = 0,
        fallback_prior_device: str = 'cpu',
    ) -> int:
        return self._ask('init_runtime', async_mode=async_mode)

    def inference(
        self,
        inputs: Any,
        data_format: Any = None,
        inputs_pass_through: Any = None,
        get_frame_id: bool = False,
        **others: Any,
    ) -> list | None:
        options = dict(data_format=data_format, inputs_pass_through=inputs_pass_through, **others)
        return self._infer(inputs, get_frame_id, settings=options)


class RKNNLite(_Runtime):
    def load_rknn(self, path: Any, key_path: Any = None) -> int:
        return self._ask('load_rknn', path=path)

    def init_runtime(
        self, target: Any = None, device_id: Any = None, async_mode: bool = False, core_mask: int = 0
    ) -> int:
        return self._ask('init_runtime', async_mode=async_mode)

    def inference(
        self,
        inputs: Any,
        data_type: Any = None,
        data_format: Any = None,
        inputs_pass_through: Any = None,
        get_frame_id: bool = False,
        reuse_outputs: bool = False,
    ) -> list | None:
        options = dict(data_format=data_format, inputs_pass_through=inputs_pass_through)
        return self._infer(inputs, get_frame_id, settings=options, data_type=data_type)


PACKAGES: dict[str, dict[str, Any]] = {
    'rknn': {},
    'rknn.api': dict(RKNN=RKNN),
    'rknn.api.rknn': dict(RKNN=RKNN),
    'rknnlite': {},
    'rknnlite.api': dict(RKNNLite=RKNNLite),
    'rknnlite.api.rknn_lite': dict(RKNNLite=RKNNLite),
}
