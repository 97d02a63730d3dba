"""Pairs a value with its lock, so that no thread can forget to take the lock."""

from collections.abc import Callable
from threading import Lock
from typing import Concatenate, Generic, ParamSpec, TypeVar

T = TypeVar("T")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class Synchronized(Generic[T]):
    def __init__(self, value: T) -> None:
        self.__lock = Lock()
        self.__value = value

    def with_lock(
        self,
        use: Callable[Concatenate[T, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Calls `use(value, ...)`, which must not keep or return any mutable part of the value."""
        with self.__lock:
            result = use(self.__value, *args, **kwargs)
            if result is self.__value:
                raise TypeError("return a copy: the value itself would outlive the lock")
            return result
