"""One optimizer step on the CPU."""
