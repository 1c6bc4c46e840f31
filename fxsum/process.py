"""Settings that all threads share, held only while some thread needs them."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


def shared_between_threads(
    setting: Callable[[], AbstractContextManager[None]],
) -> Callable[[], Iterator[None]]:
    """A generator for `contextmanager`: the first user enters `setting`, and the last leaves it."""
    lock, undo, users = threading.Lock(), ExitStack(), 0

    def hold() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                undo.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return hold


@contextmanager
@shared_between_threads
@contextmanager
def collector_paused() -> Iterator[None]:
    """Collections cost more than a view does, and in a trace free tensors at moments that vary."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
