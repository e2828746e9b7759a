"""Fit the prior of the `dinov2` methods."""
