"""`dino` and `dino-fast`."""
