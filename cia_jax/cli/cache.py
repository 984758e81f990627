"""Keeping compiled programs between runs of the command, in JAX's persistent cache.

JAX names an entry by a hash that covers the program, the compiler's version and flags, and the
processor's instruction set. So machines and versions can share one folder.
"""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs

from ..numerics.unstable import reset_cache

MOST_BYTES = 128 * 2**20
_COMPLAINT = r"Error (?:reading|writing) persistent compilation cache entry for '(.*?)'"


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    """Programs compiled in this block are saved, unless the user has set up JAX's cache or none."""
    settings = jax.config.values
    ours = (
        settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"] is None
    )
    if not ours or (folder := _private_folder()) is None:
        yield
        return
    wanted = {
        "jax_compilation_cache_dir": str(folder),
        # A command runs many small programs, which JAX would think not worth keeping.
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
        # XLA's own files for a GPU would be neither trimmed nor repaired.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    before = {name: settings[name] for name in wanted}
    try:
        _configure(wanted)
        with _discarding_damage(folder):
            yield
    finally:
        _configure(before)
        _trim(folder)


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()  # Or JAX would stay with the first folder that it saw.


def _private_folder() -> Path | None:
    """The cache's folder, if it can be made and nobody else can have put code in it."""
    try:
        folder = platformdirs.user_cache_path("cia-jax", appauthor=False)
        if not folder.is_absolute():  # The user has no home.
            return None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name == "posix":
            status = folder.stat()
            if status.st_uid != os.getuid() or status.st_mode & 0o022:
                return None
            if status.st_mode & 0o077:
                folder.chmod(status.st_mode & 0o700)
    except (OSError, RuntimeError):
        return None
    return folder


@contextlib.contextmanager
def _discarding_damage(folder: Path) -> Iterator[None]:
    """Turns JAX's warning about an entry into the removal of that entry.

    A signal or a full disk can leave half an entry. JAX then warns and compiles, but it never
    overwrites a file, so it would do both on every later run.
    """
    show_others = warnings.showwarning

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (complaint := re.match(_COMPLAINT, str(message))):
            return show_others(message, *details, **more)
        # The warning names only the function, so its programs for other shapes go too.
        with contextlib.suppress(OSError):
            for entry in folder.glob(f"{glob.escape(complaint[1])}-*-cache"):
                entry.unlink(missing_ok=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _COMPLAINT)
        warnings.showwarning = show
        yield


def _trim(folder: Path) -> None:
    """Removes the entries used longest ago, until the rest fit in `MOST_BYTES`.

    JAX's own limit would take a lock for every read, and list the folder for every write.
    """
    with contextlib.suppress(OSError):  # Another run may be trimming too.
        entries = [(entry.stat(), entry) for entry in folder.glob("*-cache")]
        entries.sort(key=lambda pair: max(pair[0].st_atime, pair[0].st_mtime), reverse=True)
        total = 0
        for status, entry in entries:
            total += status.st_size
            if total > MOST_BYTES:
                entry.unlink()
