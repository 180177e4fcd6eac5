"""Right results of each task in the forms that users bring, and the ways to corrupt them.

A result is made as plain arrays, which pass through a model and can be corrupted. A form then shapes them as a user's
decoder would.
"""

import numpy as np
from scipy.special import softmax

SAMPLES = 12
CLASSES = 40
MAP_CLASSES, HEIGHT, WIDTH = 4, 16, 24


def logits(rng, *shape, classes):
    """Return noise with one clear winner along a last axis."""
    return rng.normal(size=(*shape, classes)) + 7 * np.eye(classes)[rng.integers(classes, size=shape)]


def detections(rng):
    corners = rng.uniform(0, 40, (4, 2)) + 150 * np.arange(4)[:, None]
    return np.c_[corners, corners + rng.uniform(60, 100, (4, 2)), rng.uniform(0.75, 0.99, 4), rng.integers(3, size=4)]


def maps(rng):
    blocks = logits(rng, HEIGHT // 4, WIDTH // 4, classes=MAP_CLASSES)
    return blocks.repeat(4, 0).repeat(4, 1).transpose(2, 0, 1)


def keypoints(rng):
    return np.c_[rng.uniform(0, 200, (17, 2)), rng.uniform(0.7, 0.95, 17)]


def embedding(rng):
    centres = np.random.default_rng(0).normal(size=(3, 64))
    return centres[rng.integers(3)] + rng.normal(size=64)


MAKERS = dict(
    detection=detections,
    classification=lambda rng: logits(rng, classes=CLASSES),
    segmentation=maps,
    keypoints=keypoints,
    text=lambda rng: logits(rng, 10, classes=CLASSES),
    embedding=embedding,
)


def right_results(task, seed, count=SAMPLES):
    rng = np.random.default_rng(seed)
    return np.stack([MAKERS[task](rng) for _ in range(count)])


def boxes(rows, dtype=np.float32):
    return dict(boxes=rows[:, :4].astype(dtype), scores=rows[:, 4], labels=np.rint(rows[:, 5]))


def as_bytes(scores):
    return np.rint(255 * softmax(scores, axis=-1)).astype(np.uint8)


def masked(scores):
    """The last class is switched off, as by a mask before the softmax."""
    return np.concatenate([scores, np.full_like(scores[..., :1], -1e4)], axis=-1)


FORMS = {
    ('detection', 'arrays'): boxes,
    ('detection', 'lists'): lambda rows: {key: value.tolist() for key, value in boxes(rows).items()},
    ('detection', 'batch of one'): lambda rows: {key: value[None] for key, value in boxes(rows, float).items()},
    ('classification', 'logits'): lambda scores: scores.astype(np.float32),
    ('classification', 'probabilities'): lambda scores: softmax(scores)[None],
    ('classification', 'percent'): lambda scores: 100 * softmax(scores),
    ('classification', 'uint8'): as_bytes,
    ('classification', 'int8'): lambda scores: (as_bytes(scores).astype(int) - 128).astype(np.int8)[None],
    ('classification', 'label'): lambda scores: int(scores.argmax()),
    ('classification', 'best labels'): lambda scores: np.argsort(-scores)[:5],
    ('classification', 'name'): lambda scores: f'class {scores.argmax()}',
    ('segmentation', 'channels first'): lambda scores: scores,
    ('segmentation', 'channels last'): lambda scores: softmax(scores, axis=0).transpose(1, 2, 0),
    ('segmentation', 'int8 batch'): lambda scores: np.rint(scores.clip(-10, 10) * 12).astype(np.int8)[None],
    ('segmentation', 'labels'): lambda scores: scores.argmax(axis=0).astype(np.uint8),
    ('segmentation', 'one-hot'): lambda scores: scores == scores.max(axis=0),
    ('keypoints', 'dict'): lambda rows: dict(keypoints=rows[:, :2], scores=rows[:, 2]),
    ('keypoints', 'three columns'): lambda rows: rows[None].astype(np.float32),
    ('keypoints', 'percent'): lambda rows: dict(keypoints=rows[:, :2] / 200, scores=100 * rows[:, 2]),
    ('text', 'probabilities'): lambda steps: softmax(steps, axis=1),
    ('text', 'masked logits'): masked,
    ('text', 'symbols'): lambda steps: steps.argmax(axis=1).tolist(),
    ('text', 'string'): lambda steps: ''.join(chr(0x4E00 + symbol) for symbol in steps.argmax(axis=1)),
    ('embedding', 'float16'): lambda vector: vector.astype(np.float16),
    ('embedding', 'list'): lambda vector: vector.tolist(),
}


def in_columns(columns, change):
    def corrupt(results):
        results = results.copy()
        results[..., columns] = change(results[..., columns])
        return results

    return corrupt


def half_missing(results):
    """Every other sample gives zeros, as a buffer that was never filled does."""
    results = results.copy()
    results[::2] = 0
    return results


# Each takes every sample's arrays at once.
OF_ANY_TASK = {
    'a constant': lambda results: results[[0] * len(results)],
    "another sample's": lambda results: np.roll(results, 1, axis=0),
    'missing': half_missing,
}
OF_A_TASK = dict(
    detection=dict(
        labels=in_columns(5, lambda labels: labels + 1),
        scores=in_columns(4, lambda scores: scores / 2),
        places=in_columns([0, 2], lambda x: x + 12),
    ),
    classification=dict(labels=lambda scores: np.roll(scores, 1, axis=-1)),
    segmentation=dict(
        labels=lambda scores: np.roll(scores, 1, axis=1), places=lambda scores: np.roll(scores, 2, axis=3)
    ),
    keypoints=dict(
        labels=lambda rows: np.roll(rows, 1, axis=1),
        scores=in_columns(2, lambda scores: scores / 4),
        places=in_columns(0, lambda x: x + 25),
    ),
    text=dict(labels=lambda steps: np.roll(steps, 1, axis=2), places=lambda steps: steps[:, ::-1]),
    embedding=dict(places=lambda vectors: np.roll(vectors, 1, axis=1)),
)


def corruptions(task):
    return {**OF_ANY_TASK, **OF_A_TASK[task]}


def decode_detections(outputs, image_shape):
    return boxes(outputs[0][0])
