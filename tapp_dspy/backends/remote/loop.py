"""The background event loop and connection pool that sync and async callers share."""

import asyncio
import atexit
import os
from collections.abc import Coroutine
from concurrent.futures import Future
from contextvars import Context
from functools import cache
from threading import Lock, Thread
from typing import Any

import aiohttp

_start_lock = Lock()


def run_in_background[T](coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    with _start_lock:
        loop = _start_loop(os.getpid())
    # An empty context, so that long-lived tasks do not retain the caller's DSPy settings.
    return Context().run(asyncio.run_coroutine_threadsafe, coroutine, loop)


def get_session() -> aiohttp.ClientSession:
    """Return the shared session. Only coroutines on the background loop may use it."""
    return _create_session(os.getpid())


# Cached by process id, since a forked child inherits neither the thread nor usable sockets.
@cache
def _start_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="tapp-http", daemon=True).start()
    atexit.register(lambda: pid == os.getpid() and run_in_background(_shut_down()).result(5))
    return loop


@cache
def _create_session(pid: int) -> aiohttp.ClientSession:
    # Uvicorn and llama.cpp close a connection after 5 idle seconds, so close it first.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())


async def _shut_down() -> None:
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await get_session().close()
