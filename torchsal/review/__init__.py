"""The live page on which a person accepts, rejects and corrects what `detect` found."""
