import shlex
from typing import NamedTuple

import pytest

from cia_jax.cli import main


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def command(line):
        return Run(main(shlex.split(line)), *capsys.readouterr())

    return command
