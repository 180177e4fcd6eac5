"""Synthetic scenes of coloured shapes, with their boxes, labels and masks."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from pycocotools import mask as mask_util

CLASSES = ('box', 'disc', 'wedge')
# (height, width). None is square and few are multiples of 32, since either would hide faults.
TEST_SIZES = [(240, 320), (250, 333), (320, 213), (222, 333), (216, 384), (300, 260), (187, 251), (351, 263)]


class Scene(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    masks: np.ndarray


def draw_shape(label: int, x: int, y: int, width: int, height: int, canvas: tuple[int, int]) -> np.ndarray:
    mask = np.zeros(canvas, np.uint8)
    if label == 0:
        cv2.rectangle(mask, (x, y), (x + width, y + height), 1, -1)
    elif label == 1:
        cv2.ellipse(mask, (x + width // 2, y + height // 2), (width // 2, height // 2), 0, 0, 360, 1, -1)
    else:
        cv2.fillPoly(mask, [np.array([[x, y + height], [x + width, y + height], [x + width // 2, y]])], 1)
    return mask


def draw_scene(
    rng: np.random.Generator,
    height: int,
    width: int,
    sizes: tuple[float, float],
    count: tuple[int, int] = (3, 6),
    border_share: float = 0.25,
) -> Scene:
    """Draw a BGR image in which about ``border_share`` of the shapes touch or cross an edge."""
    corners = rng.integers(40, 200, (4, 4, 3), dtype=np.uint8)
    image = cv2.resize(corners, (width, height), interpolation=cv2.INTER_CUBIC)
    image = np.clip(image + rng.normal(0, 4, (height, width, 1)), 0, 255).astype(np.uint8)
    boxes, labels, masks = [], [], []
    wanted = rng.integers(*count)
    for _ in range(20 * wanted):
        if len(boxes) == wanted:
            break
        w, h = (int(side) for side in rng.uniform(*sizes, 2))
        x, y = int(rng.integers(0, width - w)), int(rng.integers(0, height - h))
        if rng.random() < border_share:
            outside = max(0.0, rng.uniform(-0.1, 0.3))
            dx, dy = int(outside * w), int(outside * h)
            x, y = [(-dx, y), (width - w + dx, y), (x, -dy), (x, height - h + dy)][rng.integers(4)]
        label = int(rng.integers(3))
        mask = draw_shape(label, x, y, w, h, (height, width))
        if any((mask & other).sum() > 0.25 * min(mask.sum(), other.sum()) for other in masks):
            continue
        colour = rng.integers(0, 70, 3)
        colour[label] = rng.integers(210, 256)
        image[mask > 0] = colour
        x, y, w, h = cv2.boundingRect(mask)
        boxes.append([x, y, x + w, y + h])
        labels.append(label)
        masks.append(mask)
    return Scene(image, np.array(boxes, np.float32), np.array(labels), np.array(masks))


def write_test_set(folder: Path, *, seed: int = 1, count: int = 24) -> None:
    """Write ``images/`` and a COCO ``annotations.json`` under ``folder``."""
    rng = np.random.default_rng(seed)
    (folder / 'images').mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for index in range(count):
        height, width = TEST_SIZES[index % len(TEST_SIZES)]
        side = max(height, width)
        scene = draw_scene(rng, height, width, (0.12 * side, 0.3 * side), border_share=0.35)
        name = f'{index:02d}.jpg'
        cv2.imwrite(str(folder / 'images' / name), scene.image, [cv2.IMWRITE_JPEG_QUALITY, 80])
        images.append(dict(id=index + 1, file_name=name, height=height, width=width))
        for (x1, y1, x2, y2), label, mask in zip(scene.boxes.tolist(), scene.labels, scene.masks):
            counts = mask_util.encode(np.asfortranarray(mask))['counts'].decode()
            annotations.append(
                dict(
                    id=len(annotations) + 1,
                    image_id=index + 1,
                    iscrowd=0,
                    category_id=int(label) + 1,
                    bbox=[x1, y1, x2 - x1, y2 - y1],
                    area=int(mask.sum()),
                    segmentation=dict(size=[height, width], counts=counts),
                )
            )
    categories = [dict(id=index + 1, name=name) for index, name in enumerate(CLASSES)]
    coco = dict(images=images, annotations=annotations, categories=categories)
    (folder / 'annotations.json').write_text(json.dumps(coco), encoding='utf-8')
