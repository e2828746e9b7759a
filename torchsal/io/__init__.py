"""Files: images, masks, checkpoints, finding them and writing them safely."""
