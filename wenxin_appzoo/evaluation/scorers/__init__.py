"""The built-in Scorers. Each module registers its own, and imports what is heavy when used."""
