"""Watch what a script reads and draws with OpenCV, and let it run with no screen, keyboard or camera."""

from __future__ import annotations

import os
import re
from typing import Any

from .link import ask
from .telling import after, tell_picture, tell_rectangle

_READS_RGB = 256
_CAMERA = re.compile(r'-?\d+$|/dev/|\w+://|.* ! ')
_WINDOW_CALLS = (
    *('imshow', 'namedWindow', 'destroyWindow', 'destroyAllWindows', 'resizeWindow', 'moveWindow'),
    *('setWindowProperty', 'setWindowTitle', 'setMouseCallback', 'startWindowThread'),
)
_WIDTH, _HEIGHT, _RATE, _COUNT = 3, 4, 5, 7


def watch_opencv(cv2: Any) -> None:
    after(cv2, 'imread', _on_read)
    after(cv2, 'imdecode', _on_decode)
    after(cv2, 'rectangle', _on_rectangle)
    cv2.VideoCapture = type('VideoCapture', (_Capture,), dict(_stock=cv2.VideoCapture))
    for name in _WINDOW_CALLS:
        setattr(cv2, name, lambda *_, **__: None)
    cv2.getWindowProperty = lambda *_, **__: 1.0
    cv2.waitKey = cv2.waitKeyEx = lambda delay=0: ask('key', waits=delay <= 0)[0]
    cv2.pollKey = lambda: cv2.waitKey(1)
    trackbars: dict[tuple[str, str], int] = {}
    cv2.createTrackbar = cv2.setTrackbarPos = lambda name, window, value, *_: trackbars.update({(name, window): value})
    cv2.getTrackbarPos = lambda name, window: trackbars.get((name, window), -1)


def _on_read(pixels: Any, filename: Any, *others: Any, flags: int = 1, **_: Any) -> None:
    flags = next((value for value in others if isinstance(value, int)), flags)
    tell_picture(pixels, filename, is_rgb=flags > 0 and bool(flags & _READS_RGB), is_file=True)


def _on_decode(pixels: Any, buf: Any, flags: int) -> None:
    tell_picture(pixels, '', is_rgb=flags > 0 and bool(flags & _READS_RGB))


def _on_rectangle(_: Any, img: Any, *arguments: Any, **keywords: Any) -> None:
    first = arguments[0] if arguments else keywords.get('rec', keywords.get('pt1', ()))
    names = ('rec',) if len(first) == 4 else ('pt1', 'pt2')
    given = {**dict(zip((*names, 'color', 'thickness', 'lineType', 'shift'), arguments)), **keywords}
    if 'rec' in given:  # OpenCV draws this form through the last pixel inside, but it stands for the whole width.
        left, top, width, height = given['rec']
        corners = [left, top, left + width, top + height]
    else:
        corners = [*given['pt1'], *given['pt2']]
    corners = [float(value) / 2 ** given.get('shift', 0) for value in corners]
    canvas = img.get() if hasattr(img, 'get') else img  # A UMat holds its pixels elsewhere.
    tell_rectangle(canvas, corners, address=id(img), is_filled=given.get('thickness', 1) < 0)


class _Capture:
    """A video file is read as usual. A camera or a stream is never opened: the check supplies its frames."""

    _stock: Any

    def __init__(self, *arguments: Any, **keywords: Any):
        self._video = self._stock()
        self._name, self._count = '', 0
        self._camera_size: list[int] | None = None
        self._frame = None
        if arguments or keywords:
            self.open(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._video, name)

    def open(self, *arguments: Any, **keywords: Any) -> bool:
        source = arguments[0] if arguments else keywords.get('filename', keywords.get('index'))
        self._name, self._count, self._camera_size = str(source), 0, None
        if os.path.isfile(self._name) or not _CAMERA.match(self._name):
            return self._video.open(*arguments, **keywords)
        self._camera_size = ask('camera')[0]
        return True

    def isOpened(self) -> bool:
        return self._camera_size is not None or self._video.isOpened()

    def get(self, propId: int) -> float:
        if self._camera_size is None:
            return self._video.get(propId)
        width, height = self._camera_size
        return float({_WIDTH: width, _HEIGHT: height, _RATE: 30, _COUNT: -1}.get(propId, 0))

    def grab(self) -> bool:
        self._count += 1
        if self._camera_size is None:
            return ask('may_read_frame', number=self._count)[0] and self._video.grab()
        self._frame = next(iter(ask('camera_frame')[1]), None)
        return self._frame is not None

    def retrieve(self, *arguments: Any, **keywords: Any) -> tuple[bool, Any]:
        if self._camera_size is not None:
            return self._frame is not None, self._frame
        succeeded, frame = self._video.retrieve(*arguments, **keywords)
        tell_picture(frame, f'{os.path.basename(self._name)}, frame {self._count}')
        return succeeded, frame

    def read(self, *arguments: Any, **keywords: Any) -> tuple[bool, Any]:
        return self.retrieve(*arguments, **keywords) if self.grab() else (False, None)

    def release(self) -> None:
        self._camera_size = None
        self._video.release()


WATCHERS = {'cv2': watch_opencv}
