"""The `cia-jax` command. Nothing heavy is imported until the arguments have been parsed."""

import atexit
import importlib
import io
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..model.names import printable
from . import process

if TYPE_CHECKING:
    from .flags import Flags


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Ctrl-C and SIGTERM end the whole process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label may not fit the terminal.
    with process.stopping_at_once(), process.outliving_readers():
        status = _parse_and_run(list(sys.argv[1:] if argv is None else argv) or ["--help"])
        if argv is None:
            # Registered last, so it runs before JAX's clean-up, where Ctrl-C prints a traceback.
            atexit.register(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
    return status


def _parse_and_run(arguments: list[str]) -> int:
    import typer

    from .flags import Flags, app

    try:
        parsed = app(arguments, prog_name="cia-jax", standalone_mode=False)
    except typer.TyperException as error:
        _say("error", error.format_message())
        return 2
    # Help and --version give an exit status instead of flags.
    return _run(parsed) if isinstance(parsed, Flags) else parsed


def _run(flags: "Flags") -> int:
    try:
        import jax

        from .. import ConvergenceError
        from .cache import keeping_programs

        name = type(flags).__name__.removesuffix("Flags").lower()
        command = importlib.import_module(f".{name}_command", __name__)
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            try:
                with jax.enable_x64(_uses_float64(flags)), keeping_programs():
                    command.run(flags)
            except (ValueError, ConvergenceError, jax.errors.JaxRuntimeError) as error:
                _say("error", error)
                return 1
    except OSError as error:
        _say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except MemoryError as error:
        _say("error", f"out of memory. {error}")
        return 1
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 130
    return 0


def _uses_float64(flags: "Flags") -> bool:
    """Unless the flags say, a fit does, and other commands follow JAX's own setting."""
    import jax

    from .flags import FitFlags

    if jax.default_backend() == "tpu":
        if flags.float64:
            raise ValueError(
                "a TPU has no float64; leave out --float64, or set JAX_PLATFORMS=cpu to use the CPU"
            )
        return False
    if flags.float64 is None:
        return isinstance(flags, FitFlags) or jax.enable_x64.value
    return flags.float64


def _say(kind: str, message: object) -> None:
    print(f"{kind}:", printable(" ".join(str(message).split("\n"))), file=sys.stderr)
