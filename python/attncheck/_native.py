"""The C++ library, through ctypes. harness/python/library.cpp lists the actions that it answers."""

from __future__ import annotations

import ctypes
import functools
import json
import weakref
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any


class Unsupported(Exception):
    """Raised by a kernel to skip a case. A skip is counted, and is never a pass."""


class Undecided(AssertionError):
    """Nothing was wrong, but a wrong output could have passed too."""


_ERRORS: dict[str, type[Exception]] = {
    "bad input": ValueError,
    "no device": Unsupported,
    "memory": MemoryError,
    "other": RuntimeError,
}
_LIBRARY = Path("lib", "libattncheck-python.so")


def home() -> Path:
    """The folder that holds bin/, lib/ and share/: the package, or in a checkout its build."""
    package = Path(__file__).resolve().parent
    for folder in (package, package.parent.parent / "build"):
        if (folder / _LIBRARY).exists():
            return folder
    raise ImportError(f"{package} has no {_LIBRARY}: install a wheel, or build the checkout")


@functools.cache
def _library() -> ctypes.CDLL:
    # Merely loading the library runs instructions that an older processor lacks.
    ask = ctypes.CDLL(str(home() / "lib" / "libattncheck-processor.so")).attncheck_processor_problem
    ask.restype = ctypes.c_char_p
    if problem := ask():
        raise RuntimeError(problem.decode())
    library = ctypes.CDLL(str(home() / _LIBRARY))
    library.attncheck_ask.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p]
    library.attncheck_ask.restype = ctypes.c_void_p
    library.attncheck_reply_text.argtypes = [ctypes.c_void_p]
    library.attncheck_reply_text.restype = ctypes.c_char_p
    library.attncheck_reply_free.argtypes = [ctypes.c_void_p]
    library.attncheck_reply_free.restype = None
    return library


class Reply:
    """The answer to one request. The memory and the backend that it names last as long as it does."""

    def __init__(self, action: str, request: dict[str, Any], about: int | None = None) -> None:
        library = _library()
        text = json.dumps(request, allow_nan=False).encode()
        self._handle: int = library.attncheck_ask(action.encode(), text, about)
        finalizer: Any = weakref.finalize(self, library.attncheck_reply_free, self._handle)
        finalizer.atexit = False  # tensors may still be in use while Python shuts down
        answer = json.loads(library.attncheck_reply_text(self._handle))
        if "error" in answer:
            raise _ERRORS[answer["error"]](answer["message"])
        self.result: Any = answer["result"]

    def ask(self, action: str, /, **request: Any) -> Reply:
        """A request about the backend that this reply opened."""
        return Reply(action, request, self._handle)


def ask(action: str, /, **request: Any) -> Reply:
    return Reply(action, request)


class _Callback:
    """Lets the library call a function, and keeps the exception that ctypes would print and ignore.

    A signal that arrives while C++ works is handled by the first Python instruction after it. In a function
    that comes before any `try`. So the library resumes a generator, which waits inside its `try`.
    """

    def __init__(self, function: Callable[[int], None]) -> None:
        self.raised: BaseException | None = None
        self._closing = False
        self._calls = self._loop(function)
        next(self._calls)
        self._pointer = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._calls.send)
        self.address = ctypes.c_void_p.from_buffer(self._pointer).value

    def _loop(self, function: Callable[[int], None]) -> Generator[None, int, None]:
        try:
            while True:
                function((yield))
        except BaseException as error:
            self.raised = error
        if not self._closing:
            yield  # returning would raise StopIteration in ctypes

    def close(self) -> None:
        self._closing = True
        self._calls.close()
        self.raised = None  # its traceback holds this object


def ask_with_callback(action: str, function: Callable[[int], None], /, **request: Any) -> Any:
    """The result of an action that calls `function` on this thread. What that raises ends the action."""
    callback = _Callback(function)
    try:
        try:
            result = Reply(action, request, callback.address).result
        except RuntimeError:
            if callback.raised is None:
                raise
        if callback.raised is not None:
            raise callback.raised
        return result
    finally:
        callback.close()
