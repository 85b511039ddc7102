"""Opens the MTP head or draft model that `draft=` names, and checks its vocabulary."""

import os

from unpad.checkpoint import Checkpoint, Opener, open_checkpoint
from unpad.config import DRAFT_METHODS, EngineConfig
from unpad.errors import CheckpointError, OptionError
from unpad.frontend.devices import runs_on_torch
from unpad.models import Model, load_model
from unpad.models.loading import MtpUse
from unpad.models.vision.loading import ImageOptions
from unpad.text import load_tokenizer


def load_with_mtp(config: EngineConfig, checkpoint: Checkpoint) -> Model:
    """The model, with its MTP head if `draft=` may use one."""
    uses: dict[object, MtpUse] = {"mtp": "required", "auto": "optional"}
    return load_model(
        checkpoint,
        random_weights=config.random_weights,
        context=config.context,
        for_torch=runs_on_torch(config),
        mtp=uses.get(config.draft, "skip"),
        images=ImageOptions(config.mmproj, config.image_tokens),
    )


def load_draft_model(
    config: EngineConfig, checkpoint: Checkpoint, model: Model, opener: Opener = open_checkpoint
) -> tuple[Model, Checkpoint] | None:
    """The draft model, if `draft=` names one. None of its weights is read yet."""
    if config.draft is None or config.draft in DRAFT_METHODS:
        return None
    try:
        own = opener(config.draft, weights=not config.random_weights)
    except CheckpointError as error:
        raise OptionError(
            f"draft is {os.fspath(config.draft)!r:.200}, which is not one of "
            f"{', '.join(DRAFT_METHODS)}, and not a model: {error}"
        ) from error
    draft = load_model(
        own, random_weights=config.random_weights, for_torch=runs_on_torch(config), images=None
    )
    if "score" not in draft.calls:
        raise OptionError(f"the draft model {own.name} is not a decoder that generates")
    if difference := _vocabulary_difference(checkpoint, model, own, draft):
        raise OptionError(
            f"the draft model {own.name} has another vocabulary than {checkpoint.name}: "
            f'{difference}. Use a model of the same family, or draft="ngram"'
        )
    return draft, own


def _vocabulary_difference(
    checkpoint: Checkpoint, model: Model, own: Checkpoint, draft: Model
) -> str | None:
    """Compares tokenizers, since models of one family may pad their embeddings differently."""
    theirs, ours = load_tokenizer(checkpoint), load_tokenizer(own)
    sizes = f"it has {draft.vocab_size:,} tokens, not {model.vocab_size:,}"
    if not (theirs and ours):
        return None if draft.vocab_size == model.vocab_size else sizes
    for token in range(max(theirs.vocab_size, ours.vocab_size)):
        if (spelled := ours.token_bytes(token)) != (expected := theirs.token_bytes(token)):
            shown = (repr(data.decode(errors="backslashreplace")) for data in (spelled, expected))
            found = "token {} is {:.60}, not {:.60}".format(token, *shown)
            return found if draft.vocab_size == model.vocab_size else f"{sizes}, and {found}"
    return None
