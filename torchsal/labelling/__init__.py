"""Review the objects that `detect` found, and export them as a data set."""
