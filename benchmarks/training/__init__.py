"""Time to a held-out loss: `grids` tunes each side without a clock, and `race` times them."""
