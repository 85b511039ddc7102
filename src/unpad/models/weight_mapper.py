"""Finds each weight of a graph among a checkpoint's tensors."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from unpad.checkpoint import Checkpoint, StoredTensor
from unpad.checkpoint.dtypes import DECODERS
from unpad.errors import CheckpointError, UnsupportedError
from unpad.graph import Graph, Weight, ops
from unpad.models import weights
from unpad.models.architecture import Architecture, Join, Tensors
from unpad.models.config import Config
from unpad.models.weights import WeightSource

# Tensors that converters write either fused, with the parts' rows in this order, or separately.
_GGUF_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_shexp": ("ffn_gate_shexp", "ffn_up_shexp"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_GGUF_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_LAYER_TENSOR = re.compile(r"blk\.(\d{1,9})\.(.+)\.(\w+)")


def text_tensors(checkpoint: Checkpoint) -> Tensors:
    """A folder's tensors, with those of a multimodal model's text part under their plain names."""
    return {text_name(name): tensor for name, tensor in checkpoint.tensors.items()}


def text_name(name: str) -> str:
    name = name.replace("language_model.", "", 1).replace("model.text_model.", "model.", 1)
    return name.replace("model.mtp.", "mtp.", 1)


def stored_names(architecture: Architecture, name: str) -> list[str]:
    """The names that a weight may have in a folder, in order of preference."""
    names = [name]
    for part, stored in architecture.stored_as.items():
        names += [n.replace(part, it, 1) for n in names if part in n for it in stored.split("|")]
    return names + [name.removeprefix(architecture.base_prefix) for name in names]


def has_mtp(checkpoint: Checkpoint) -> bool:
    """Checks the tensors, since a config may declare a head that the file lacks."""
    return any(name.startswith("mtp.") or ".nextn." in name for name in text_tensors(checkpoint))


class WeightMapper:
    def __init__(
        self, checkpoint: Checkpoint, architecture: Architecture, *, for_torch: bool = False
    ) -> None:
        self._name, self._for_torch = checkpoint.name, for_torch
        self._tensors = text_tensors(checkpoint)
        self._architecture = architecture
        self._used: set[str] = set()
        self.mixed_types: set[str] = set()  # of tensors that were converted, to be joined

    def safetensors(self, graph: Graph) -> dict[Weight, WeightSource]:
        head, sources = graph.nodes[-1], {}
        for weight in graph.find(Weight):
            # Tied weights may be saved under either name.
            in_head = isinstance(head.op, ops.LMHead) and weight == head.op.weight
            sources[weight] = self.source(weight, *[f"{head.scope}.weight"] * in_head)
        return sources

    def source(self, weight: Weight, *other_names: str) -> WeightSource:
        """One weight of a folder."""
        name = self._stored_name(weight.name, *other_names)
        if name is None and weight.stacked and not weight.transposed:
            return self._concatenate(weight, list(self._separate_experts(weight)))
        if taps := weight.taps:
            kernel = weight.outputs, weight.inputs // taps, taps
            return weights.by_tap(weight, self._use(name or weight.name, kernel))
        if name and weight.stacked and self._architecture.experts_may_be_transposed:
            count, outputs, inputs = weight.shape
            if outputs != inputs and self._tensors[name].shape == (count, inputs, outputs):
                tensor = self._use(name, (count, inputs, outputs))
                return weights.stored(weight, tensor, transposed=True)
        transposed = weight.transposed and not (name and self._tensors[name].repacked)
        shape = weight.shape if transposed else weights.by_output(weight)
        return weights.stored(weight, self._use(name or weight.name, shape), transposed=transposed)

    def _stored_name(self, name: str, *other_names: str) -> str | None:
        names = stored_names(self._architecture, name)
        return next((name for name in (*names, *other_names) if name in self._tensors), None)

    def gguf(self, graph: Graph, config: Config) -> dict[Weight, WeightSource]:
        sources = self._gguf_sources(graph, config)
        for name in sorted(set(self._tensors).difference(self._used, _GGUF_ROPE_TENSORS)):
            match = _LAYER_TENSOR.fullmatch(name) or re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name)
            if not match or not self._architecture.unused_in_gguf(config, int(match[1]), match[2]):
                raise self._unused(name, self._architecture.model_type)
        return sources

    def gguf_mtp(self, mtp: Graph, config: Config) -> dict[Weight, WeightSource]:
        sources = self._gguf_sources(mtp, config)
        for name in sorted(set(self._tensors) - self._used):
            if ".nextn." in name:
                raise self._unused(name, "MTP head")
        return sources

    def _unused(self, name: str, model: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._name} has the tensor {name}, for which unpad's {model} has no use; "
            "the output would be wrong without it"
        )

    def _gguf_sources(self, graph: Graph, config: Config) -> dict[Weight, WeightSource]:
        by_name = {self._gguf_name(weight, config): weight for weight in graph.find(Weight)}
        sources = {}
        for name, weight in by_name.items():
            joins = self._architecture.join_gguf.items()
            join = next((join for suffix, join in joins if weight.name.endswith(suffix)), None)
            if join and name not in self._tensors:
                sources[weight] = self._join(name, weight, join, config)
            else:
                sources[weight] = self._gguf_source(name, weight, by_name)
            for suffix, undo in self._architecture.undo_gguf.items():
                if weight.name.endswith(suffix):
                    sources[weight] = undo(sources[weight], config)
        return sources

    def _separate_experts(self, weight: Weight) -> Iterator[StoredTensor]:
        """Most published folders have a tensor for each matrix of each expert."""
        module, _, leaf = weight.name.rpartition(".")
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        count, rows, columns = weight.shape
        for expert in range(count):
            for part in parts:
                name = f"{module}.{expert}.{part}.weight"
                yield self._use(self._stored_name(name) or name, (rows // len(parts), columns))

    def _separate_gguf_experts(self, name: str, weight: Weight) -> list[StoredTensor]:
        """Mixtral's files from before April 2024 have them too, such as blk.0.ffn_up.7.weight."""
        count, rows, columns = weights.by_output(weight)
        parts = [it.replace("_exps.", ".{}.") for it in _parts_of(name) or [name]]
        if "{}" not in parts[0] or parts[0].format(0) not in self._tensors:
            return []
        shape = rows // len(parts), columns
        return [self._use(part.format(expert), shape) for expert in range(count) for part in parts]

    def _gguf_name(self, weight: Weight, config: Config) -> str:
        names = self._architecture.gguf_names
        layer = re.search(r"(?<=\.)\d+(?=\.)", weight.name)
        pattern = weight.name
        if layer:
            pattern = f"{pattern[: layer.start()]}{{}}{pattern[layer.end() :]}"
        number = layer and layer[0]
        if pattern.startswith("mtp."):  # GGUF stores the MTP head as one more layer
            pattern = pattern.replace("mtp.layers.", "model.layers.")
            number = str(config.layers("num_hidden_layers"))
        module, _, kind = pattern.rpartition(".")
        choices, suffix = (names[pattern], "") if pattern in names else (names[module], f".{kind}")
        candidates = [choice.format(number) + suffix for choice in choices.split("|")]
        present = (n for n in candidates if any(t in self._tensors for t in (n, *_parts_of(n))))
        return next(present, candidates[0])

    def _gguf_source(
        self, name: str, weight: Weight, by_name: Mapping[str, Weight]
    ) -> WeightSource:
        if name not in self._tensors:
            if any(part in self._tensors for part in _parts_of(name)):
                return self._fuse(weight, _parts_of(name))
            if tensor := self._slice_of_fused(name, by_name):
                return weights.stored(weight, tensor, transposed=False)
            if weight.stacked and (tensors := self._separate_gguf_experts(name, weight)):
                return self._concatenate(weight, tensors)
        tensor = self._use(name, weights.by_output(weight), loose=True)
        return weights.stored(weight, tensor, transposed=False)

    def _join(self, name: str, weight: Weight, join: Join, config: Config) -> WeightSource:
        layer = ".".join(name.split(".")[:2])
        read = join(lambda part, shape: self._use(f"{layer}.{part}", shape), config)
        return weights.computed(weight, read)

    def _fuse(self, weight: Weight, names: list[str]) -> WeightSource:
        if len(names) > 2 or not weight.is_matrix:  # their sizes are not known here
            raise UnsupportedError(f"{self._name} has {names[0]}, which unpad expects joined")
        *experts, rows, columns = weights.by_output(weight)
        half = rows // 2
        halves = [self._use(name, (*experts, half, columns)) for name in names]
        starts = range(0, prod(experts) * half, half)
        tensors = [weights.rows_of(part, at, at + half) for at in starts for part in halves]
        return self._concatenate(weight, tensors)

    def _slice_of_fused(self, name: str, by_name: Mapping[str, Weight]) -> StoredTensor | None:
        match = _LAYER_TENSOR.fullmatch(name)
        for kind, parts in _GGUF_FUSED.items():
            if not match or match[2] not in parts:
                continue
            fused = f"blk.{match[1]}.{kind}.{match[3]}"
            siblings = _parts_of(fused)
            if fused in self._tensors and all(sibling in by_name for sibling in siblings):
                counts = [by_name[sibling].shape[0] for sibling in siblings]
                tensor = self._use(fused, (sum(counts), *by_name[name].shape[1:]))
                at = siblings.index(name)
                return weights.rows_of(tensor, sum(counts[:at]), sum(counts[: at + 1]))
        return None

    def _concatenate(self, weight: Weight, tensors: list[StoredTensor]) -> WeightSource:
        source = weights.concatenated(weight, tensors)
        if source.packed or not (source.quant or any(it.packed for it in tensors)):
            return source
        paired = weight.stacked and not weight.transposed and len(tensors) == 2 * weight.shape[0]
        if self._for_torch and paired:
            halves = weights.gate_and_up(weight, tensors)
            if all(it.packed or it.dtype != "f32" for it in halves):
                return replace(source, quant=None, halves=halves)
        self.mixed_types |= {(it.packed or it).dtype for it in tensors}
        return replace(source, quant=None) if self._for_torch else source

    def _use(self, name: str, shape: tuple[int, ...], *, loose: bool = False) -> StoredTensor:
        tensor = checked_tensor(self._name, self._tensors, name, shape, loose=loose)
        self._used.add(name)
        return tensor


def checked_tensor(
    source: str, tensors: Tensors, name: str, shape: tuple[int, ...], *, loose: bool = False
) -> StoredTensor:
    if name not in tensors:
        raise CheckpointError(f"{source} lacks the tensor {name}")
    tensor = tensors[name]
    # llama.cpp's converter adds and drops axes of size 1, and folds a grouped norm's weight.
    reshaped = _squeezed(tensor.shape) == _squeezed(shape) or (prod(tensor.shape),) == shape
    if tensor.shape != shape and not (loose and reshaped):
        raise CheckpointError(
            f"{source}: the tensor {tensor.name} has shape {list(tensor.shape)}, "
            f"but the config implies {list(shape)}"
        )
    if tensor.dtype not in DECODERS:
        raise UnsupportedError(
            f"{source}: the tensor {tensor.name} has type {tensor.dtype.upper()}; "
            f"unpad reads {', '.join(DECODERS).upper()}"
        )
    return tensor


def _parts_of(name: str) -> list[str]:
    match = _LAYER_TENSOR.fullmatch(name)
    if not match:
        return []
    return [f"blk.{match[1]}.{part}.{match[3]}" for part in _GGUF_FUSED.get(match[2], ())]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
