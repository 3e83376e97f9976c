"""`tune` beside grids of full runs, and `diagnose` beside other ways to measure sharpness."""
