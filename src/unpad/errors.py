"""Every error that a user can cause. Each takes one argument, a message that names the cause."""


class UnpadError(Exception):
    """Base of every error that unpad raises on purpose.

    Example: `except unpad.UnpadError as error: print(error)`.
    """


class CheckpointError(UnpadError):
    """A checkpoint is missing, damaged or cannot be downloaded.

    Example: `LLM("./no-such-folder")`.
    """


class UnsupportedError(UnpadError):
    """A valid checkpoint or option asks for something that unpad does not implement.

    Example: `LLM(folder)`, where the folder has only `pytorch_model.bin`.
    """


class MissingExtraError(UnsupportedError, ModuleNotFoundError):
    """An optional dependency is not installed.

    Example: `import unpad.nn` without PyTorch. The message ends with the command to install it.
    """


class OptionError(UnpadError, ValueError):
    """An argument or generation option is unknown or makes no sense.

    Example: `llm.generate("Hi", temperature=-1)`.
    """


class PromptError(UnpadError, ValueError):
    """A prompt or conversation cannot be turned into valid token ids.

    Example: `llm.chat([{"content": "Hi"}])`, whose message has no role.
    """


class ContextLengthError(PromptError):
    """A prompt does not fit the context.

    Example: `LLM(model, context=64).generate("word " * 100)`.
    """


class TemplateError(UnpadError):
    """The chat template is missing, broken, or rejects the conversation.

    Example: `llm.chat(messages)` on GPT-2, which has no template.
    """


class MemoryBudgetError(UnpadError):
    """The model or a request cannot fit the memory budget.

    Example: `LLM(model, memory="1MiB")`.
    """


class NumericalError(UnpadError):
    """The model produced NaN or infinity.

    Example: a training run that diverges at too high a `--learning-rate`.
    """


class EngineClosedError(UnpadError):
    """The engine was closed before or during the call.

    Example: `llm.generate("Hi")` after `llm.close()`.
    """


class DataError(UnpadError):
    """A data file cannot be read, or holds something other than what was expected.

    Example: a CSV row with more cells than its header. The message has the file and the line.
    """
