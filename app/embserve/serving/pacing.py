"""Makes refusing cheap, while most of a transport's requests are refused as overload.

A loop that wakes for each request finds its code pushed out of the CPU's caches by a batch, and
then pushes the batch's data out in turn. The accepted requests pay for both. So the loop rests
between short spells of work, and refuses many requests in each.
"""

import asyncio
import time
from collections.abc import Callable

_REST_SECONDS = 0.012
_WORK_SECONDS = 0.002
# The share of refusals is an average over about this many replies.
_REPLIES_REMEMBERED = 128
_LEAST_SHARE = 0.4


class Pacer:
    """Use it on one event loop."""

    def __init__(self, is_busy: Callable[[], bool]) -> None:
        """`is_busy` says whether the loop has fallen behind, and so must not rest."""
        self._is_busy = is_busy
        self.share = 0.0
        self._rest_is_due = False

    @property
    def is_refusing(self) -> bool:
        return self.share > _LEAST_SHARE

    def count(self, replies: int, refusals: int) -> None:
        """Counts one turn's replies, and how many of them were refusals."""
        self.share += (refusals - self.share * replies) / _REPLIES_REMEMBERED
        if refusals and self.is_refusing and not self._rest_is_due:
            self._rest_is_due = True
            asyncio.get_running_loop().call_later(_WORK_SECONDS, self._rest)

    def _rest(self) -> None:
        self._rest_is_due = False
        if not self._is_busy():
            time.sleep(_REST_SECONDS)
