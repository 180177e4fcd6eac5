"""The error that sends a search from the emulation to the toolkit's builds."""


class EmulationError(Exception):
    """The emulation cannot run a graph. The message completes "since ..."."""
