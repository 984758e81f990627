"""The `cia-jax` command. Nothing heavy is imported until the arguments have been parsed."""

import importlib
import io
import sys
import warnings
from collections.abc import Sequence

import typer

from ..io.text import printable
from .options import Options, app


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label may not fit the terminal.
    try:
        parsed = app(arguments, prog_name="cia-jax", standalone_mode=False)
    except typer.TyperException as error:
        _say("error", error.format_message())
        return 2
    # Help and --version give an exit status instead of options.
    return _run(parsed) if isinstance(parsed, Options) else parsed


def _run(options: Options) -> int:
    try:
        import jax

        from .. import ConvergenceError

        command = importlib.import_module(f".{type(options).__name__.lower()}", __name__)
        with warnings.catch_warnings(), jax.enable_x64(options.float64 or jax.enable_x64.value):
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            try:
                command.run(options)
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


def _say(kind: str, message: object) -> None:
    print(f"{kind}:", printable(" ".join(str(message).split("\n"))), file=sys.stderr)
