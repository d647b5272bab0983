"""The output store: its format, and how it is staged and then published whole."""
