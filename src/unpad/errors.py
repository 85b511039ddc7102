"""Everything that a user can cause raises one of these."""


class UnpadError(Exception):
    """Base of every error that unpad raises on purpose."""


class CheckpointError(UnpadError):
    """A checkpoint is missing, damaged or cannot be downloaded."""


class UnsupportedError(UnpadError):
    """A valid checkpoint or option asks for something that unpad does not implement."""


class MissingExtraError(UnsupportedError, ModuleNotFoundError):
    """An optional dependency is not installed."""


class OptionError(UnpadError, ValueError):
    """An argument or generation option is unknown or makes no sense."""


class PromptError(UnpadError, ValueError):
    """A prompt or conversation cannot be turned into valid token ids."""


class ContextLengthError(PromptError):
    """A prompt does not fit the context."""


class TemplateError(UnpadError):
    """The chat template is missing, broken, or rejects the conversation."""


class MemoryBudgetError(UnpadError):
    """The model or a request cannot fit the memory budget."""


class NumericalError(UnpadError):
    """The model produced NaN or infinity."""


class EngineClosedError(UnpadError):
    """The engine was closed before or during the call."""


class DataError(UnpadError):
    """A data file cannot be read, or holds something other than what was expected."""
