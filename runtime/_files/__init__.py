"""How an artifact gets to the disk and back whole."""
