"""How the shipped refiners are made."""
