"""The registry of causes, its page in the manual, and what every imitation must keep to."""

import sys
import types

import pytest
from mmdeploy.core import FUNCTION_REWRITER

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.causes.catalogue import all_causes, check_ids
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.explain.causes.registered import applicable_causes
from mmdeploy_parity.models.checkpoint import load_model
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.preprocessing import Pipelines, reference_steps
from mmdeploy_parity.models.reference import ReferenceDetector
from mmdeploy_parity.registry import CAUSES
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.tasks import table  # noqa: F401 - it fills the catalogue
from tests.test_docs import blocks
from tests.zoo import EXPORT_IMAGE, FEW_IMAGES, Case
from tools import generate

PAGE = generate.CAUSES_PAGE


def test_the_page_lists_the_registry():
    assert PAGE.read_text(encoding='utf-8') == generate.causes_page(), 'Run tools/generate.py.'


def test_each_cause_is_registered_under_its_id():
    assert [cause.id for cause in all_causes()] == list(CAUSES.module_dict)


def test_an_unknown_id_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'clip_to_padded'"):
        check_ids(['clip_to_padding'])


def test_a_users_cause_may_warn_through_foretell():
    methods = dict(locate=None, imitate=None, foretell=lambda self, export: f'{export} ignores it')
    assert type('Own', (DetectorCause,), methods)().config_warning('the export') == 'the export ignores it'


def load(case):
    deployment = Deployment.load(*case.arguments)
    model = load_model(deployment).module
    return ExportedDetector(deployment, model), ReferenceDetector(model, reference_steps(deployment), Pipelines())


def state(model):
    return [
        (
            sorted(vars(module)),
            len(module._forward_hooks),
            len(module._forward_pre_hooks),
            repr(vars(module).get('test_cfg')),
        )
        for module in model.modules()
    ]


@pytest.mark.parametrize('model', ['cascade_mask_rcnn', 'centernet', 'rtmdet', 'ssd', 'yolov3', 'yolox'])
def test_imitations_leave_no_patch_behind(model):
    export, reference = load(Case.of(model, 'ort_masks' if 'mask' in model else 'ort_dynamic'))
    sample = ImageSample(EXPORT_IMAGE, 'image')
    before, found = state(export.model), reference.run(sample)
    imitations = [cause.imitate(export) for cause in applicable_causes(export)]
    assert imitations
    reference.run(sample, imitations)
    with export.model.backbone.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        reference.run(sample, imitations)
    assert state(export.model) == before
    assert (reference.run(sample).boxes == found.boxes).all()


def test_the_configs_alone_show_ignored_settings_and_caps(tmp_path):
    model = {'model.test_cfg.nms.class_agnostic': True, 'model.test_cfg.max_per_img': 300}
    export, _ = load(Case.of('retinanet', 'ort_static_192').changed(tmp_path, model=model))
    warned = {cause.id for cause in applicable_causes(export) if cause.config_warning(export)}
    assert warned == {'class_agnostic_ignored', 'keep_ratio_dropped', 'per_class_cap'}


@pytest.mark.slow
def test_the_backbone_runs_once_an_image_for_all_experiments(tmp_path, monkeypatch):
    from mmdet.models import ResNet

    from mmdeploy_parity.explain.search import BoxTrials

    calls, counts, forward, search = [], [], ResNet.forward, BoxTrials.find

    def counted_search(*arguments):
        calls.clear()
        answer = search(*arguments)
        counts.append(len(calls))
        return answer

    monkeypatch.setattr(ResNet, 'forward', lambda self, x: calls.append(1) or forward(self, x))
    monkeypatch.setattr(BoxTrials, 'find', counted_search)
    assert len(Case.of('mask_rcnn', 'ort_masks').deploy(tmp_path / 'work', images=FEW_IMAGES).causes()) > 1
    assert counts == [len(FEW_IMAGES)]


def offset_decode(self, priors, predictions):
    return FUNCTION_REWRITER.get_context().origin_func(self, priors, predictions) + 3


@pytest.mark.slow
def test_the_example_of_a_new_cause_is_proven(tmp_path, monkeypatch):
    module = types.ModuleType('own_causes')
    monkeypatch.setitem(sys.modules, module.__name__, module)
    FUNCTION_REWRITER.register_rewriter('mmdet.models.dense_heads.yolox_head.YOLOXHead._bbox_decode')(offset_decode)
    try:
        exec(blocks('docs/api.md', 'python')[-1], vars(module))
        outcome = Case.of('yolox').deploy(tmp_path / 'work', images=FEW_IMAGES)
    finally:
        FUNCTION_REWRITER._registry.remove_record(offset_decode)
        CAUSES.module_dict.pop('boxes_offset', None)
    assert (outcome.causes(), outcome.stage['unexplained']) == ({'boxes_offset'}, False)
