"""A forked child, such as a DataLoader's worker, has only the thread that forked. It must wait for no other."""

import os
import threading
from collections.abc import Callable

_CAN_FORK = hasattr(os, "register_at_fork")


def in_each_child(function: Callable[[], object]) -> None:
    if _CAN_FORK:
        os.register_at_fork(after_in_child=function)


def brief_lock() -> threading.Lock:
    """A lock that a fork waits for. Its holder must take no other lock, and run no plugin's code."""
    lock = threading.Lock()
    if _CAN_FORK:
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
