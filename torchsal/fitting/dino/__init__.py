"""Fit the prior of the `dino` methods."""
