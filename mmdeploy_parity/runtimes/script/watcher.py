"""Answer a script's requests: record what it reads, feeds and draws, and be its camera and its keyboard."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError, ParityError, UnusableSampleError
from mmdeploy_parity.files import readable_name
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.feed import Size
from mmdeploy_parity.programs.listener import Reply, Request
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.runtimes.rknn.stand_in.calls import ToolkitCalls
from mmdeploy_parity.runtimes.rknn.stand_in.served import ServedModel
from mmdeploy_parity.runtimes.script.observed import Observed, Rectangle
from mmdeploy_parity.samples.images import ImageSample, find_images

_NO_KEY, _SPACE = -1, 32
_QUIT_KEYS = (ord('q'), 27)
# A loop that shows a window and does nothing else gets a key to quit after this many turns.
_WAITS_BEFORE_QUITTING = 20
_MOST_IDLE_CALLS = 1000
_MOST_READS_PAST_THE_END = 50


class EndlessLoopError(ParityError):
    """The script has been given all that there is, and goes on asking. The message says for what."""


class Watcher:
    """Each public method serves the request of its name.

    Args:
        camera: The images that stand for the frames of any camera.
        model_input: What the user has stated of it.

    Attributes:
        progress: Grows whenever the script builds, reads or feeds something new.
    """

    def __init__(
        self,
        run: Run,
        observed: Observed,
        python: Path | None,
        camera: Sequence[str],
        model_input: Mapping[str, Any],
    ):
        self._run, self._observed, self._camera = run, observed, camera
        self.toolkit = ToolkitCalls(run, python, self._on_inference, model_input)
        self.progress = 0
        self._idle_calls = self._waits = self._reads_past_the_end = 0
        self._frames: list[ImageSample] = []
        self._frame_size: Size | None = None

    def answer(self, request: Request) -> Reply:
        if 'handle' not in request.arguments:
            return getattr(self, request.call)(request, **request.arguments) or Reply()
        if request.call != 'inference':
            self._advance()
        return self.toolkit.answer(request)

    def picture(self, request: Request, name: str, is_rgb: bool, is_file: bool) -> None:
        if is_file:
            self._run.files.inputs.add([request.path(name)])
        name = readable_name(Path(name).name if is_file else name)
        if self._observed.add_picture(request.arrays[0], name, request.lines, is_rgb=is_rgb):
            self._advance()

    def rectangle(self, request: Request, size: list[int], address: int, corners: list[float], is_filled: bool) -> None:
        canvas, moment = (size[0], size[1]), len(self._observed.calls)
        self._observed.add_rectangle(
            Rectangle(
                tuple(corners), is_filled, canvas, (address, self.progress), request.arrays[0], request.lines, moment
            )
        )

    def session_run(self, request: Request, model: str) -> None:
        self._count_call(
            request, self._observed.add_call(Path(model), request.arrays, request.arrays, {}, request.lines)
        )

    def model_in_memory(self, request: Request) -> Reply:
        content = request.arrays[0].tobytes()
        file = self._observed.scratch / f'{hashlib.sha256(content).hexdigest()[:8]}.onnx'
        file.write_bytes(content)
        return Reply(str(file))

    def key(self, request: Request, waits: bool) -> Reply:
        self._waits += 1
        if self._waits > _MOST_IDLE_CALLS:
            raise EndlessLoopError(f'it waits at {request.place} for a key other than q and Esc')
        if self._waits > _WAITS_BEFORE_QUITTING:
            return Reply(_QUIT_KEYS[self._waits % 2])
        return Reply(_SPACE if waits else _NO_KEY)

    def camera(self, request: Request) -> Reply:
        if not self._camera:
            raise InputError(
                f'{request.place} opens a camera or a stream, which a check never does. Add --inputs with a folder of '
                'images, and they are played as its frames.'
            )
        if self._frame_size is None:
            self._frames = find_images(self._camera)[: self._observed.most_calls]
            height, width = self._frames[0].read().shape[:2]
            self._frame_size = width, height
            self._run.notice(f'{request.place} opens a camera. The images of --inputs were played as its frames.')
        return Reply(self._frame_size)

    def camera_frame(self, request: Request) -> Reply:
        while self._frames and self._frame_size:
            image = self._frames.pop(0)
            try:
                frame = ModelInput(resize='letterbox_center').resizing(self._frame_size).pixels(image.read())
            except UnusableSampleError as error:
                self._run.skip(image.name, error.reason)
                continue
            self._observed.add_picture(frame, image.name, request.lines)
            self._advance()
            return Reply(arrays=[frame])
        self._read_past_the_end(f'it asks its camera for more frames at {request.place}')
        return Reply()

    def may_read_frame(self, request: Request, number: int) -> Reply:
        if number <= self._observed.most_calls:
            return Reply(True)
        self._run.notice(f'A video was ended after {self._observed.most_calls} frames. --max-samples allows more.')
        self._read_past_the_end(f'it reads on past the end of its video at {request.place}')
        return Reply(False)

    def _on_inference(
        self, request: Request, model: ServedModel, fed: Arrays, options: Mapping[str, Any], outputs: Arrays
    ) -> None:
        self._count_call(request, self._observed.add_call(model, request.arrays, fed, options, request.lines))

    def _count_call(self, request: Request, is_new: bool) -> None:
        self._idle_calls += 1
        if is_new:
            self._advance()
        elif self._idle_calls > _MOST_IDLE_CALLS:
            raise EndlessLoopError(
                f'it has run its model {_MOST_IDLE_CALLS} times at {request.place} with no new image'
            )

    def _read_past_the_end(self, what: str) -> None:
        self._reads_past_the_end += 1
        if self._reads_past_the_end > _MOST_READS_PAST_THE_END:
            raise EndlessLoopError(what)

    def _advance(self) -> None:
        self.progress += 1
        self._idle_calls = self._waits = 0
