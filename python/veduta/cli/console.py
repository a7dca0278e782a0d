"""Console output. Results go to standard output; messages and progress go to standard error."""

import errno
import io
import json
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NoReturn

import click

from veduta.runtime.errors import MissingExtraError
from veduta.runtime.parallel import WORKER_THREAD_PREFIX
from veduta.runtime.progress import ProgressCallback, set_progress_listener

# A task that ends within the delay shows nothing, and so does not import rich.
BAR_DELAY_SECONDS = 0.3
LOG_DELAY_SECONDS = 2.0
_BAR_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 15.0
_WORKER_TIMEOUT_SECONDS = 0.4
_INTERRUPTED_STATUS = 130
_BROKEN_PIPE_STATUS = 141
_HINTS_BY_ERRNO = {
    errno.ENOSPC: "free some space, or write elsewhere",
    errno.EDQUOT: "free some space, or write elsewhere",
    errno.EROFS: "write elsewhere",
    errno.EACCES: "check its permissions, and that no other program has it open",
    errno.ENOENT: "check the path",
}

# Held by the task whose progress is displayed, which hides any nested task.
_display_lock = threading.Lock()


def print_status(message: str) -> None:
    """Print `message` as one line on standard error."""
    # Not click.echo: a progress bar replaces sys.stderr to print messages above itself.
    print(escape_unprintable(message), file=sys.stderr, flush=True)


def print_line(text: str) -> None:
    """Print `text` as one line on standard output."""
    click.echo(escape_unprintable(text))


def print_resumed_count(row_count: int) -> None:
    print_status(f"Keeping {format_count(row_count, 'row')} from before.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose first column is left-aligned, and whose others are right-aligned."""
    lines = [[escape_unprintable(str(cell)) for cell in row] for row in (header, *rows)]
    name_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        click.echo("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)]))


def escape_unprintable(text: str) -> str:
    """Return `text` with escape sequences for control characters, which file names may contain."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 photo", "2,000 photos" or "15 classes"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def format_errors(error_count: int) -> str:
    """Return the clause of a final message that counts unreadable photos, if there are any."""
    return f"; {format_count(error_count, 'photo')} could not be read" if error_count else ""


@contextmanager
def show_progress(description: str, total: int) -> Iterator[ProgressCallback]:
    """The `ProgressListener` of commands: a bar on a terminal, and periodic lines in a log."""
    completed, start_time, finished = 0, time.monotonic(), threading.Event()

    def add_steps(step_count: int) -> None:
        nonlocal completed
        completed += step_count

    def format_status() -> str:
        if not 0 < completed < total:
            return f"{completed:,}/{total:,}"
        seconds_left = (time.monotonic() - start_time) * (total - completed) / completed
        return f"{completed:,}/{total:,}, {timedelta(seconds=round(seconds_left))} left"

    def draw_bar() -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task(description, total=total, status=format_status())
            while not finished.wait(_BAR_INTERVAL_SECONDS):
                bar.update(task, completed=completed, status=format_status(), refresh=True)

    def log_lines() -> None:
        while not finished.is_set():
            sys.stderr.write(f"{description}: {format_status()}\n")
            finished.wait(_LOG_INTERVAL_SECONDS)

    def display_after(delay_seconds: float, display: Callable[[], None]) -> None:
        if not finished.wait(delay_seconds) and _display_lock.acquire(blocking=False):
            try:
                display()
            finally:
                _display_lock.release()

    mode = (BAR_DELAY_SECONDS, draw_bar) if sys.stderr.isatty() else (LOG_DELAY_SECONDS, log_lines)
    thread = threading.Thread(target=display_after, args=mode, daemon=True)
    thread.start()
    try:
        yield add_steps
    finally:
        finished.set()
        thread.join()


@contextmanager
def report_to_console() -> Iterator[None]:
    """Show progress and warnings, and turn an expected error into one line and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), set_progress_listener(show_progress):
            warnings.showwarning = lambda message, *_, **__: print_status(f"Warning: {message}")
            # Pillow's warnings about metadata name no file, and do not affect the pixels.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
            sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        hint = f" See '{error.ctx.command_path} --help'." if error.ctx else ""
        _exit_with_error(f"Error: {error.format_message()}{hint}", error.exit_code, error)
    except KeyboardInterrupt as error:
        _exit_with_error("Interrupted.", _INTERRUPTED_STATUS, error)
    except BrokenPipeError as error:
        message = "Error: the program reading the output closed it early."
        _exit_with_error(message, _BROKEN_PIPE_STATUS, error)
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        hint = f"; {_HINTS_BY_ERRNO[error.errno]}" if error.errno in _HINTS_BY_ERRNO else ""
        _exit_with_error(f"Error: {location}{error.strerror or error}{hint}", 1, error)
    except MemoryError as error:
        _exit_with_error("Error: out of memory; use fewer --jobs or fewer photos", 1, error)
    except (ValueError, MissingExtraError) as error:
        _exit_with_error(f"Error: {error}", 1, error)


def _exit_with_error(message: str, status: int, error: BaseException) -> NoReturn:
    if os.environ.get("VEDUTA_TRACEBACK"):
        raise error
    print_status(" ".join([message, *getattr(error, "__notes__", ())]))
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes again at exit, and would report the same error with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # At exit Python waits for each worker to finish its batch, which is slow for large photos.
    deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
    for thread in threading.enumerate() if status == _INTERRUPTED_STATUS else ():
        if thread.name.startswith(WORKER_THREAD_PREFIX):
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                os._exit(status)
    sys.exit(status)
