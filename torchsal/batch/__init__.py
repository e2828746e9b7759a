"""Many photos: finding them, naming and rendering their outputs, and the run that keeps those up to date."""
