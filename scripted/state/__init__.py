"""What an optimizer remembers: the store, its schema, and snapshots of it."""
