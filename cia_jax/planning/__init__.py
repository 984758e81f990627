"""The backward pass: one backup, run over a horizon or to its fixed point."""
