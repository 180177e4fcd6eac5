"""Applications with faults, and the results files that they write."""

import json
import runpy
from pathlib import Path

CAUSES = {
    'colours': 'input_channel_order',
    'scale': 'input_not_normalized',
    'mean': 'input_mean_std',
    'stretch': 'app_resize',
    'size': 'app_resize',
    'nearest': 'app_resize',
    'centred': 'app_padding',
    'pad value': 'app_padding',
    'factor': 'app_rescale',
    'offset': 'app_rescale',
    'xywh': 'app_box_format',
    'label': 'app_label_offset',
    'threshold': 'app_threshold',
    'nms': 'app_nms',
    'clip': 'app_clip',
    'whole': 'app_rounding',
}


def causes_of(family, faults):
    causes = {**CAUSES, 'scale': 'input_normalized_twice'} if family == 'yolox' else CAUSES
    return {causes[fault] for fault in faults if fault in causes}


def write_app(folder, model, family, faults=()):
    source = Path(__file__).with_name('users_app.py').read_text(encoding='utf-8')
    file = folder / 'app.py'
    file.write_text(f'{source}\nMODEL, FAMILY, SLIPS = {str(model)!r}, {family!r}, {set(faults)!r}\n', encoding='utf-8')
    return file


def results_of(app, images):
    detect, entries = runpy.run_path(str(app))['detect'], []
    for image in images:
        found = detect(str(image))
        for (x1, y1, x2, y2), score, label in zip(*(found[key].tolist() for key in ('boxes', 'scores', 'labels'))):
            entries.append(dict(image_id=image.name, category_id=label, bbox=[x1, y1, x2 - x1, y2 - y1], score=score))
    return entries


def write_results(folder, entries, encoding='utf-8'):
    file = folder / 'results.json'
    file.write_text(json.dumps(entries, ensure_ascii=False), encoding=encoding)
    return file


def proven(stage):
    return {cause['id'] for cause in stage['causes'] if cause['status'] == 'proven'}
