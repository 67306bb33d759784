"""Why there is no native kernel."""


class BuildError(RuntimeError):
    """Native code cannot be had. The message says why."""


class NoKernel(BuildError):
    """Nothing is broken: the generator does not cover this rule, or the kernel this device."""
