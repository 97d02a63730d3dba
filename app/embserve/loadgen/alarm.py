"""A timer that is accurate to microseconds. The event loop's timers round to a millisecond, which
is longer than many requests take, and busy-waiting would take a core from the server."""

import asyncio
import ctypes
import os
import time
from collections.abc import Callable

_ABSOLUTE = 1  # TFD_TIMER_ABSTIME
_libc = ctypes.CDLL(None, use_errno=True)


class Alarm:
    """Once its time has come, calls back on every turn of the event loop until set or cleared."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._file = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._file < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._setting = (ctypes.c_long * 4)()  # An itimerspec: a zero interval, then the expiry.
        self._moment = 0.0
        asyncio.get_running_loop().add_reader(self._file, callback)

    def set(self, moment: float) -> None:
        """Sets the alarm to go off when `time.monotonic()` reaches `moment`."""
        if moment != self._moment:
            self._moment = moment
            self._setting[2], self._setting[3] = divmod(int(moment * 1e9), 1_000_000_000)
            _libc.timerfd_settime(self._file, _ABSOLUTE, self._setting, None)

    def clear(self) -> None:
        self.set(0)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._file)
        os.close(self._file)
