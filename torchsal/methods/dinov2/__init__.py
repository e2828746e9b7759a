"""`dinov2`, `dinov2-fast` and `dinov2-fine`."""
