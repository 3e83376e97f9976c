"""The solver beside its peers. `fits` and `cutest` count evaluations; the other suites are timed."""
