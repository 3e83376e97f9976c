"""The memory that each number format takes, and what it costs in quality."""
