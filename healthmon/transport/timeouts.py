"""A total timeout for a blocking network call.

A socket timeout restarts with every byte, and does not cover DNS resolution.
"""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


def call_with_timeout(timeout_seconds: float, function: Callable[[], T]) -> T:
    """Return the result of `function`, or raise TimeoutError after `timeout_seconds`.

    After a timeout the caller must close the connection, which makes `function` return.
    """
    future: Future[T] = Future()

    def call_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    # Use a daemon thread, because a ThreadPoolExecutor thread would block process exit.
    Thread(target=call_function, name="channel-exchange", daemon=True).start()
    return future.result(timeout_seconds)
