"""PyTorch's tensors on device-buddy's pools."""

import contextlib
import ctypes
import functools
import operator
import threading
import weakref

from . import _build

__all__ = ["budget", "check", "label", "sleep", "trim_cpu", "use_for_cpu", "use_for_cuda", "wake"]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(_build.compiled()))


def _call(name: str, *arguments: object) -> None:
    function = getattr(_library(), f"db_torch_{name}")
    function.restype = ctypes.c_char_p
    if (failure := function(*arguments)) is not None:
        raise RuntimeError(failure.decode(errors="replace"))


def use_for_cuda(check: bool = False) -> None:
    """Puts CUDA tensors on a pool for each device. Call it before the first one is made.

    With `check`, overruns and writes after free are caught. Calling it again does nothing.
    """
    _call("use_for_cuda", ctypes.c_bool(check))


def use_for_cpu(check: bool = False) -> None:
    """Puts the CPU tensors that are made from now on on a host pool."""
    _call("use_for_cpu", ctypes.c_bool(check))


_thread = threading.local()


class _Scope(contextlib.AbstractContextManager[None], contextlib.ContextDecorator):
    """It may be entered again, and on several threads at once."""

    def __init__(self, begin: str, argument: object) -> None:
        self._begin = functools.partial(_call, begin, argument)

    def __enter__(self) -> None:
        self._begin()
        vars(_thread).setdefault("scopes", []).append(self)

    def __exit__(self, *_: object) -> None:
        _call("end_scope")
        if _thread.scopes.pop() is not self:
            raise RuntimeError(
                "Budgets and labels belong to a thread, so they cannot span an await or a yield."
            )


def label(name: str) -> _Scope:
    """The tensors that this thread makes within it have this name in out-of-memory reports."""
    return _Scope("begin_label", name.encode())


def budget(name: str, nbytes: int) -> _Scope:
    """The tensors that are made within it may hold at most `nbytes` on each device.

    Keep the result to enter it again, on any thread. It nests in the budget that is open now.
    """
    if not 0 <= operator.index(nbytes) < 1 << 64:
        raise ValueError(f"a budget cannot have {nbytes} bytes")
    made = ctypes.c_void_p()
    _call("new_budget", name.encode(), ctypes.c_size_t(operator.index(nbytes)), ctypes.byref(made))
    scope = _Scope("begin_budget", made)
    weakref.finalize(scope, _call, "delete_budget", made).atexit = False
    return scope


def sleep(keep_contents: bool = True) -> None:
    """Gives the devices' memory back, and keeps its addresses. Use no CUDA tensor until `wake`.

    The contents go to host memory, or else come back as zeros.
    """
    _call("sleep", ctypes.c_bool(keep_contents))


def wake() -> None:
    """Takes the memory again. Tensors and graphs then work as before. It can be tried again."""
    _call("wake")


def check() -> None:
    """Waits for the devices, and raises an error for the first stray write that it finds."""
    _call("check")


def trim_cpu() -> None:
    """Gives the host pool's idle memory back to the system, as `empty_cache` does for CUDA."""
    _call("trim_cpu")
