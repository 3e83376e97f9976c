"""Steps and whole iterations on a CUDA card. Without one, each suite says so and does nothing."""
