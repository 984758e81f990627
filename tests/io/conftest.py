import pytest


@pytest.fixture
def save(tmp_path):
    """Writes text to a file, byte for byte, and returns the path."""

    def write(text, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(text.encode(encoding))
        return path

    return write
