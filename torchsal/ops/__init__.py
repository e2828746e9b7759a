"""Batched tensor functions, which touch no file and print nothing."""
