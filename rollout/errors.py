"""The three ways in which a step of an episode can fail."""


class ToolError(Exception):
    """The call was wrong. The message goes back to the model, and the episode goes on."""


class Outage(Exception):
    """A sandbox, server or judge failed. The episode says nothing about the model, so it gets no score."""


class ContextFull(Exception):
    """The conversation leaves no room for another turn."""
