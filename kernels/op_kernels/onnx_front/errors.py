"""What loading a model raises."""


class ModelError(ValueError):
    """The model is damaged, invalid, or uses an op that no back end has."""
