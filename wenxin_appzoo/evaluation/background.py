"""Running a coroutine from code that is not async."""

import asyncio
import os
import threading
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def result_of(awaitable: Awaitable[T]) -> T:
    """On one lasting loop: a notebook's thread has its own, and a user's client keeps its first."""

    async def awaited() -> T:
        return await awaitable

    future = asyncio.run_coroutine_threadsafe(awaited(), _loop_of(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C.


@cache
def _loop_of(_process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # The caller gets them from its future.
                loop.run_forever()

    threading.Thread(target=run, name="scorers", daemon=True).start()
    return loop
