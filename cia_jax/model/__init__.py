"""Models: their checks, their storage, and the operations that a backup asks of them."""
