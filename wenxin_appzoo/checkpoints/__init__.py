"""Models on disk: finding them, and reading and writing their weights in each layout."""
