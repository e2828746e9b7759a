"""Score folders of maps, and show the scores as tables and plots."""
