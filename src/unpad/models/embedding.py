"""Finds whether a checkpoint embeds or reranks, and gives its graph the output that takes."""

import logging
from dataclasses import replace

from unpad.checkpoint import Checkpoint
from unpad.errors import CheckpointError, UnsupportedError
from unpad.graph import Graph, Node, ops
from unpad.models import sentence_transformers, weights
from unpad.models.architecture import Architecture
from unpad.models.config import Config
from unpad.models.pooling import HIDDEN, PoolingHead
from unpad.models.weight_mapper import WeightMapper, text_tensors

logger = logging.getLogger("unpad")


def is_classifier(checkpoint: Checkpoint) -> bool:
    return "ForSequenceClassification" in str(checkpoint.config.get("architectures"))


def encoder_head(
    checkpoint: Checkpoint, architecture: Architecture, c: Config, graph: Graph, random: bool
) -> PoolingHead:
    """For a model with no decoder."""
    width = graph.outputs[HIDDEN].width
    head = sentence_transformers.read_pooling(checkpoint, width, random_weights=random)
    labels = len(c.section("id2label")) or c.size("num_labels", 2)
    if not head and architecture.classifier and is_classifier(checkpoint) and labels == 1:
        source_of = weights.random if random else WeightMapper(checkpoint, architecture).source
        layers = tuple(spec.find(source_of) for spec in architecture.classifier(c))
        head = PoolingHead("rerank", 1, ("cls",), layers)
    elif not head:
        logger.warning(
            f"{checkpoint.name} is neither a sentence-transformers model nor a cross-encoder with "
            "one label, so `embed` gives the mean of its hidden states."
        )
        head = PoolingHead("embed", width, ("mean",))
    return sentence_transformers.with_text_settings(head, checkpoint.path)


def with_pooling(
    checkpoint: Checkpoint, graph: Graph, random: bool
) -> tuple[Graph, PoolingHead | None]:
    """A decoder embeds if its folder says how. It still generates, if it has an LM head."""
    *body, lm_head = graph.nodes
    assert isinstance(lm_head.op, ops.LMHead)
    hidden = lm_head.inputs[0]
    tied = any(isinstance(it.op, ops.Embed) and it.op.table == lm_head.op.weight for it in body)
    generates = tied or random or lm_head.op.weight.name in text_tensors(checkpoint)
    try:
        head = sentence_transformers.read_pooling(checkpoint, hidden.width, random_weights=random)
        head = head and sentence_transformers.with_text_settings(head, checkpoint.path)
    except (CheckpointError, UnsupportedError) as error:
        if not generates:
            raise
        logger.warning(f"The model cannot embed: {error}")
        head = None
    if head is None:
        return graph, None
    if isinstance((last := graph.producers()[hidden]).op, ops.Scale):  # it belongs to the logits
        hidden = last.inputs[0]
    output = Node(ops.Output(HIDDEN), (hidden,), None)
    return replace(graph, nodes=(*body, output, *[lm_head] * generates)), head
