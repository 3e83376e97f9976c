"""The commands, the figures and the matrix analysis."""
