"""Steps and checkpoints on several ranks."""
