"""Keeps standard output for the result, and sends progress and messages to standard error."""

from __future__ import annotations

import atexit
import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TextIO, cast

from fxsum.errors import printable
from fxsum.views.text.grid import Page

if TYPE_CHECKING:
    from rich.live import Live
    from rich.spinner import Spinner

_STDOUT, _STDERR = 1, 2
_SECONDS_UNSEEN = 1.0
_SECONDS_A_FRAME = 0.13
_MARGIN = 3  # the spinner, a space, and the last column, where some terminals wrap


def _point(descriptor: int, at: str | int) -> None:
    """Redirect a file descriptor to a path or to another descriptor."""
    opened = os.open(at, os.O_WRONLY) if isinstance(at, str) else os.dup(at)
    os.dup2(opened, descriptor)
    os.close(opened)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(OSError, ValueError, AttributeError):
            cast(TextIO, stream).flush()


@contextmanager
def surviving_closed_pipe(is_stderr: bool = False) -> Iterator[None]:
    """Ignore a closed pipe while writing, so that the exit status still reports a budget."""
    stream = sys.stderr if is_stderr else sys.stdout
    try:
        yield
        if stream is not None:
            stream.flush()
    except OSError as error:
        with suppress(OSError, ValueError):  # or the flush at exit would print an error
            _point(stream.fileno(), os.devnull)
        if not is_stderr and error.errno not in (errno.EPIPE, errno.EINVAL):  # EINVAL on Windows
            raise


def say(message: str) -> None:
    """Print a message on standard error, with control characters escaped."""
    if sys.stderr is not None:
        page = Page(None, sys.stderr.encoding)
        lines = (page.safe(printable(line)) for line in message.split("\n"))
        with surviving_closed_pipe(is_stderr=True):
            print("fxsum:", "\n".join(lines), file=sys.stderr)


class _Progress:
    """Wraps a stream, and can show a spinner with the current task and the seconds below it."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.doing = "Starting"
        self._live: Live | None = None
        self._is_mid_line = False
        self._lock = threading.RLock()
        self._stopped = threading.Event()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self._lock, suppress(OSError, ValueError):
            # Printing through rich would wrap the text and hold back an unfinished line.
            self._wipe()
            self._is_mid_line = not text.endswith("\n") if text else self._is_mid_line
            self.stream.write(text)
            self.stream.flush()
        return len(text)

    def start(self) -> None:
        """Show the spinner once the work has taken a second."""
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        console = Console(file=self.stream, force_jupyter=False)
        if console.is_interactive:  # a dumb terminal cannot erase a line
            # rich's own refresh thread would draw over a line that the model has not finished.
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            spinner = Spinner("line")  # its frames are ASCII
            threading.Thread(target=self._spin, args=(self._live, spinner), daemon=True).start()

    def _spin(self, live: Live, spinner: Spinner) -> None:
        from rich.text import Text

        start = time.monotonic()
        self._stopped.wait(_SECONDS_UNSEEN - _SECONDS_A_FRAME)
        while not self._stopped.wait(_SECONDS_A_FRAME):
            with self._lock, suppress(OSError, ValueError), live.console as console:
                if self._is_mid_line or self._stopped.is_set():
                    continue
                page = Page(max(console.width - _MARGIN, 1), console.encoding)
                line = page.safe(f"{printable(self.doing)} ({time.monotonic() - start:.0f} s)")
                spinner.update(text=Text(page.clipped(line, page.width)))  # a str would be markup
                if not live.is_started:
                    live.start()
                    console.show_cursor()  # or a crash or a kill would leave it hidden
                live.update(spinner, refresh=True)

    def _wipe(self) -> None:
        if self._live is not None:
            with suppress(OSError, ValueError):
                self._live.stop()

    def stop(self) -> None:
        """Erase the spinner for good."""
        self._stopped.set()
        with self._lock:
            self._wipe()


class Backstage(ExitStack):
    """Runs the model's code with its prints sent to standard error, and its logs discarded.

    File descriptors are redirected too, since native code and child processes write straight to
    them. With `debug`, logs are kept.
    """

    def __init__(self, *, debug: bool, owns_process: bool) -> None:
        super().__init__()
        self._debug, self._owns_process = debug, owns_process
        self._is_writing = False
        self._progress = _Progress(sys.stderr or self.enter_context(open(os.devnull, "w")))  # noqa: SIM115

    def announce(self, doing: str) -> None:
        self._progress.doing = doing

    def announce_writing(self, path: str) -> None:
        """Announce a write, and let Ctrl-C raise from here on so that partial files are removed."""
        self._is_writing = True
        self.announce(f"Writing {path}")

    def __enter__(self) -> Backstage:
        progress = self._progress
        _flush()
        with suppress(OSError, ValueError, AttributeError):  # a stream may have no descriptor
            self._move_descriptors()
        self.callback(_flush)
        self.enter_context(redirect_stdout(cast(TextIO, progress)))
        if progress.isatty() and not self._debug:
            progress.start()
            self.callback(progress.stop)
        if self._owns_process:
            self.callback(atexit.register, _keep_exit_quiet)
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
                signal.signal(signal.SIGINT, self._interrupt)
        return self

    def _move(self, descriptor: int, to: str | int) -> int:
        kept = os.dup(descriptor)
        self.callback(os.close, kept)
        self.callback(_point, descriptor, kept)
        _point(descriptor, to)
        return kept

    def _move_descriptors(self) -> None:
        self._move(_STDOUT, _STDERR)
        if not self._debug and sys.stderr.fileno() == _STDERR:
            kept, encoding = self._move(_STDERR, os.devnull), sys.stderr.encoding
            self._progress.stream = self.enter_context(
                os.fdopen(os.dup(kept), "w", encoding=encoding, errors="backslashreplace")
            )
            # A log handler may keep this stream and write to it after the copy is closed.
            self.callback(setattr, self._progress, "stream", sys.stderr)

    def _interrupt(self, number: int, frame: object) -> NoReturn:
        # Libraries swallow a KeyboardInterrupt as they are imported, or abort on it.
        if self._debug or self._is_writing:
            raise KeyboardInterrupt
        with suppress(RuntimeError):  # the signal came in the middle of a write
            self._progress.stop()
        os._exit(128 + number)


def _keep_exit_quiet() -> None:
    """Keep the model's exit handlers, and C's final flush, from writing to standard output."""
    _flush()
    with suppress(OSError):
        _point(_STDOUT, _STDERR)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
