"""Run `python -m benchmarks` from the repository's root. docs/performance.md gives the method."""
