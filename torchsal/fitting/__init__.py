"""Fit a prior to photos, with masks or without."""
