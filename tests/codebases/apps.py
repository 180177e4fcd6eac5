"""Programs as their users would write them. MODEL and SLIPS come from the environment."""

import os

import cv2
import numpy as np
import onnxruntime

SESSION = onnxruntime.InferenceSession(os.environ['MODEL'])
SLIPS = os.environ.get('SLIPS', '').split()


def run(bgr, mean=(120, 115, 110), std=(60, 58, 56)):
    pixels = bgr if 'bgr' in SLIPS else bgr[..., ::-1]
    tensor = pixels / 255 if 'unit' in SLIPS else (pixels - np.array(mean)) / std
    return SESSION.run(None, {'input': tensor.transpose(2, 0, 1)[None].astype(np.float32)})[0][0]


def segment(path):
    image = cv2.imread(path)
    size = np.array(image.shape[1::-1])
    factor = min(256 / size.max(), 120 / size.min())
    flags = cv2.INTER_NEAREST if 'nearest' in SLIPS else cv2.INTER_LINEAR
    scores = run(cv2.resize(image, tuple((size * factor + 0.5).astype(int).tolist()), interpolation=flags))
    return np.stack([cv2.resize(plane, image.shape[1::-1]) for plane in scores])


def classify(path):
    image = cv2.imread(path)
    if 'stretch' in SLIPS:
        image = cv2.resize(image, (224, 224))
    else:
        size = np.array(image.shape[1::-1])
        image = cv2.resize(image, tuple((256 * size // size.min()).tolist()))
        top, left = (round((edge - 224) / 2) for edge in image.shape[:2])
        image = image[top : top + 224, left : left + 224]
    scores = run(image, (123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
    if 'softmax' in SLIPS:
        return np.exp(scores) / np.exp(scores).sum()
    best = np.argsort(-scores)[:3]
    return dict(labels=best + ('offset' in SLIPS), scores=scores[best])


def estimate_pose(path, box):
    left, top, right, bottom = box
    step = (1 if 'tight' in SLIPS else 1.25) * max((right - left) / 48, (bottom - top) / 64)
    corner = np.array([left + right, top + bottom]) / 2 - step * np.array([24, 32])
    matrix = np.c_[np.eye(2), -corner] / step
    flags = cv2.INTER_CUBIC if 'bicubic' in SLIPS else cv2.INTER_LINEAR
    heatmaps = run(cv2.warpAffine(cv2.imread(path), matrix, (48, 64), flags=flags))
    cells = [np.unravel_index(heatmap.argmax(), heatmap.shape)[::-1] for heatmap in heatmaps]
    return dict(keypoints=np.array(cells) * 4 * step + corner, scores=heatmaps.max(axis=(1, 2)))


def wrong_form(path):
    return 'cat'
