"""`connect`: the trainer's side of the parameter server."""
