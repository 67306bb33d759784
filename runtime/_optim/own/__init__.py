"""`scriptoptim.rule`, which makes an optimizer of a user's class, and its checks."""
