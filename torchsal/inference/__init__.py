"""The one path from an image to its result: `photos` for one, and `stream` for many."""
