"""The solver beside its peers. `fits` and `cutest` count evaluations; the others are timed."""
