"""mmdeploy's rewriters spend most of their time on introspection. These give the same answers faster."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from mmdeploy.core.rewriters import function_rewriter, symbolic_rewriter
from mmdeploy.core.rewriters.rewriter_utils import import_function

from mmdeploy_parity.upstream.patching import replaced


@cache
def speed_up_rewriters() -> None:
    for module in (function_rewriter, symbolic_rewriter):
        module.get_frame_func = _function_of_frame
    rewriter = function_rewriter.FunctionRewriter
    rewriter.enter, rewriter.exit = _scanning_once(rewriter.enter), _scanning_once(rewriter.exit)


def _function_of_frame(top: int = 1) -> Callable:
    """Each call of a rewriter looks itself up with ``inspect.stack``, which reads the source of every frame."""
    frame = sys._getframe(top)
    return frame.f_globals[frame.f_code.co_name]


def _scanning_once(swap_functions: Callable) -> Callable:
    """The whole heap is scanned for the holders of each function that is swapped. One scan finds them all."""
    scan = gc.get_referrers

    @wraps(swap_functions)
    def swap(rewriter: Any, *arguments: Any, **options: Any) -> None:
        @cache
        def snapshot() -> tuple[tuple, list]:
            functions = tuple(import_function(record['func_path'])[0] for record in rewriter._origin_functions)
            return functions, scan(*functions)

        def holders(function: object) -> list:
            functions, found = snapshot()
            # mmdeploy compares each entry of a holder by identity, so further holders do no harm.
            return found if any(function is known for known in functions) else scan(function)

        with replaced(gc, 'get_referrers', holders):
            swap_functions(rewriter, *arguments, **options)

    return swap
