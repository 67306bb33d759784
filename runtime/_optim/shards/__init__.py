"""DTensor parameters, as FSDP2 makes them. Importing DTensor is slow, so only they bring this package in."""
