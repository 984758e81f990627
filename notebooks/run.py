"""Executes the notebooks, or those named, and exits with 1 if any fails.

python notebooks/run.py [NOTEBOOK ...] [--save FOLDER]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

CELL_SECONDS = 600


def run(path, save):
    """Whether the notebook ran to its end. Its file is left as it is."""
    notebook, start = nbformat.read(path, as_version=4), time.monotonic()
    if any(cell.get("outputs") for cell in notebook.cells):
        print(f"{path.name}: has saved outputs; clear them", file=sys.stderr)
        return False
    with tempfile.TemporaryDirectory() as folder:
        try:
            NotebookClient(notebook, timeout=CELL_SECONDS).execute(cwd=folder)
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            print(f"{path.name}: failed\n{error}", file=sys.stderr)
            return False
    print(f"{path.name}: ran in {time.monotonic() - start:.0f} s", flush=True)
    if save:
        save.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, save / path.name)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write executed copies here")
    options = parser.parse_args()
    paths = options.notebooks or sorted(Path(__file__).parent.glob("*.ipynb"))
    passed = [run(path, options.save) for path in paths]
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
