"""What runs between processes: collectives and remote steps."""
