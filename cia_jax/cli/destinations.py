"""The files that `--out` and `--plot` name."""

import io
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .. import display
from ..model.names import printable
from . import process, terminal
from .flags import Flags

_TABLES, _PICTURES = (".csv", ".tsv", ".json"), (".png", ".svg", ".pdf")


def check(flags: Flags, *other_inputs: Path) -> None:
    """Refuse a bad destination before the work rather than after it."""
    inputs = [path for path in (Path(flags.model), *other_inputs) if path.is_file()]
    for flag, path, kinds in ("--out", flags.out, _TABLES), ("--plot", flags.plot, _PICTURES):
        if path is None:
            continue
        folder = path.resolve().parent
        if path.suffix.lower() not in kinds:
            problem = f"the name must end in {', '.join(kinds[:-1])} or {kinds[-1]}"
        elif not folder.is_dir():
            problem = f"there is no folder {path.parent}"
        elif path.exists() and not path.is_file():
            problem = "this is not a regular file"
        elif path.exists() and any(map(path.samefile, inputs)):
            problem = "this is an input, and would be overwritten"
        elif not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
            problem = "no permission to write there"
        else:
            continue
        raise ValueError(f"{flag} {path}: {problem}")


def save(flags: Flags, columns: Callable[[], Any], draw: Callable[[], Any], caption: str) -> None:
    """Write what was asked for. Neither file is replaced unless both could be made."""
    if not (flags.out or flags.plot):
        return
    import pandas as pd

    from ..io.output import remove_scratch, replacing, table_writer

    with display.progress("writing"):
        # The long calls come first, while a signal can still end the process at once.
        writers: dict[Path, Callable[[Path], object]] = {}
        if flags.plot:
            picture = _picture(draw, caption, flags.plot.suffix[1:])
            writers[flags.plot] = lambda scratch: scratch.write_bytes(picture)
        if flags.out:
            writers[flags.out] = table_writer(pd.DataFrame(columns()), flags.out)
        with process.stopping_after(remove_scratch), ExitStack() as replacements:
            for path, write in writers.items():
                write(replacements.enter_context(replacing(path)))
            with process.not_stopping():
                replacements.close()
    for path in filter(None, (flags.out, flags.plot)):
        terminal.say(f"wrote {path}")


def _picture(draw: Callable[[], Any], caption: str, kind: str) -> bytes:
    from matplotlib import pyplot as plt

    plt.switch_backend("agg")  # There may be no display.
    figure = np.ravel(draw())[0].figure
    try:
        figure.suptitle(printable(caption), parse_math=False, color="dimgrey", fontsize="medium")
        figure.savefig(picture := io.BytesIO(), format=kind, dpi=130)
        return picture.getvalue()
    finally:
        plt.close(figure)
