"""The ways in which a runtime fails."""


class UnavailableError(Exception):
    """The runtime that was asked for is misspelt or not installed. No model is at fault."""


class RuntimeFailure(Exception):
    """A runtime gave no result for a model."""


class LoadError(RuntimeFailure):
    """The runtime refused the model."""


class RunError(RuntimeFailure):
    """The runtime loaded the model, and reported an error on these inputs."""


class CrashError(RuntimeFailure):
    """The runtime's process died. The next request starts a new one."""


class HangError(RuntimeFailure):
    """The runtime did not answer in time and was stopped. The next request starts a new one."""
