"""Keeps `opt.param_groups` and `opt.state` in step with the engine, whichever side changes."""
