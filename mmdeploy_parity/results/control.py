"""Whether a comparison could have told right results from wrong ones."""

from __future__ import annotations

from typing import Optional

from mmdeploy_parity.results.base import Result


class Control(Result):
    """The negative control, which is made where the samples differ from one another.

    Attributes:
        samples: How many samples it rests on.
        following: How much of the reference's change from sample to sample the converted model makes too: 1 for all
            of it, and 0 for none. None if the reference does not change.
        holds: False if a model that ignores its input would do as well on these samples.
    """

    samples: int
    following: Optional[float] = None
    holds: bool = True
