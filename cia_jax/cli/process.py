"""How the command meets signals and closed pipes.

Python runs a signal handler only between the main thread's bytecodes, and XLA or SciPy may hold
that thread for minutes. So the system is left to end the process at once, which is safe because
there is nothing to undo, except while files are being written.
"""

import contextlib
import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TextIO

_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def stopping_at_once() -> AbstractContextManager[None]:
    """A signal in this block ends the process, wherever it is and without a traceback."""
    # The first process of a container gets only the signals for which it has a handler.
    return _handling(_stop if os.getpid() == 1 else signal.SIG_DFL)


def stopping_after(clean_up: Callable[[], None]) -> AbstractContextManager[None]:
    """The same, once `clean_up` has run. The block must make no long call into compiled code."""

    # Not by an exception, which is lost if it is raised inside a finaliser.
    def handler(number: int, _: object) -> None:
        clean_up()
        _stop(number)

    return _handling(handler)


def not_stopping() -> AbstractContextManager[None]:
    """For the last steps of a command, which must happen together."""
    return _handling(lambda *_: None)


def _stop(number: int, _: object = None) -> None:
    # A shell abandons its script only if the command died of the signal.
    if os.name == "posix":
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    os._exit(128 + number)


@contextlib.contextmanager
def _handling(handler: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _STOPS:
                # `nohup` ignores a signal on purpose, and None could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def outliving_readers() -> Iterator[None]:
    """What is printed after its reader has gone, as in `| head`, is dropped."""
    out, err = (stream and _Droppable(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


class _Droppable:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # Or the text left in the buffer would fail again when Python exits.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            # Windows reports a closed pipe as an invalid argument.
            if not isinstance(error, ConnectionError) and error.errno != errno.EINVAL:
                raise
        return len(text)

    def flush(self) -> None:
        self.write("")
