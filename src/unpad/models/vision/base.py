"""What the rest of unpad knows of a vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.graph import Graph, Weight, ops
from unpad.models.architecture import Tensors
from unpad.models.config import Config
from unpad.models.model import Model
from unpad.models.vision import language
from unpad.models.vision.pixels import Pixels
from unpad.models.vision.stored import Names, Sources, StoredTower
from unpad.ragged import Indices, RaggedBatch, indices

if TYPE_CHECKING:
    from PIL.Image import Image

# Runs one of the tower's graphs, and returns its named outputs.
Run = Callable[[str, RaggedBatch], Mapping[str, Floats]]

PROJECTOR = "projector"  # a graph
PATCHES, HIDDEN, FEATURES = "patches", "hidden", "features"  # inputs and outputs


@dataclass(frozen=True)
class Layout:
    """What an image of some size becomes.

    It is cut into tiles, often just one. A tile is one sequence of the tower, and one run of image
    rows in the prompt.
    """

    text: str  # replaces the placeholder, and has the image token once for each image row
    tile_rows: tuple[int, ...]  # of each tile: its image rows
    patches: tuple[int, ...]  # of each tile: its rows in the tower
    grid: tuple[int, int] | None = None  # with M-RoPE: the image rows, down and across

    def rotary_offsets(self) -> Indices | None:
        """With M-RoPE, [image rows, 3]: each row's position, less the first one's.

        The token after the image takes the largest of these positions, plus one.
        """
        if self.grid is None:
            return None
        return np.indices((1, *self.grid), np.int32).reshape(3, -1).T


class Vision(ABC):
    """One subclass for each family. Making one reads no weights, and does not import Pillow."""

    placeholder: ClassVar[str]  # the special token that the chat template writes for an image
    slots = 1  # an image row has this many features, each as wide as the language model
    bidirectional = False  # a tile's image rows see each other, so a step must take all of them
    image_token_id: int  # marks the image rows, once a layout's text is tokenized
    max_rows: int  # the most image rows that one image takes
    # Its graph "main" takes whole tiles, of at most `context` patches. "projector" has no
    # attention, and takes a row for each image row.
    tower: Model

    def __init__(self, stored: StoredTower, pixels: Pixels) -> None:
        self.stored, self.pixels = stored, pixels
        self.merged = pixels.merge**2  # patches in an image row

    @property
    def row_id(self) -> int:
        """The token id that the language model is given at an image row."""
        return self.image_token_id

    @property
    def fingerprint(self) -> bytes:
        """Differs if an image's features might. It downloads nothing."""
        return self.stored.fingerprint

    @abstractmethod
    def layout(self, width: int, height: int) -> Layout: ...

    @abstractmethod
    def tiles(self, image: "Image") -> list[Bytes]:
        """Resizes and cuts an RGB image. Each tile is [height, width, 3]."""

    def encode(self, tiles: Sequence[Bytes], run: Run, projector_rows: int) -> list[Floats]:
        """Each tile's features, [image rows, slots * width]. The tiles are one ragged batch."""
        sizes = [prod(self.pixels.grid(tile)) for tile in tiles]
        ids = np.concatenate([self._ids(tile) for tile in tiles])
        outputs = run("main", _batch(ids, sizes, _joined([self._inputs(it) for it in tiles])))
        merged = {name: self._merge(rows) for name, rows in outputs.items()}
        rows, features = len(ids) // self.merged, []
        for start in range(0, rows, projector_rows):
            count = min(projector_rows, rows - start)
            inputs = {name: it[start : start + count] for name, it in merged.items()}
            features.append(run(PROJECTOR, _batch(np.zeros(count), [count], inputs))[FEATURES])
        edges = list(accumulate(size // self.merged for size in sizes))
        # Copies, so that holding one tile's features does not hold the others'.
        return [it.copy() for it in np.split(np.concatenate(features), edges[:-1])]

    def fetch(self) -> None:
        """Downloads the tower's file, if it has one of its own. Reading a weight would too."""
        self.stored.checkpoint.fetch()

    def rewrite(self, graph: Graph) -> Graph:
        """The language model's graph, with the ops that read images."""
        return language.with_features(graph, self.slots - 1)

    @abstractmethod
    def _inputs(self, tile: Bytes) -> dict[str, Floats]:
        """The tower's inputs. Patches that merge into one image row are consecutive."""

    def _ids(self, tile: Bytes) -> Indices:
        return np.zeros(prod(self.pixels.grid(tile)), np.int32)

    def _merge(self, rows: Floats) -> Floats:
        """From an output of the tower to the projector's input of the same name."""
        return rows.reshape(-1, self.merged * rows.shape[1])

    def _averages(self, rows: Floats) -> Floats:
        averages: Floats = rows.reshape(-1, self.merged, rows.shape[1]).mean(1)
        return averages

    def _set_tower(self, main: Graph, projector: Graph, longest: int, special: Sources) -> None:
        graphs = {"main": main, PROJECTOR: projector}
        weights = Graph.union(graphs.values()).find(Weight)
        sources = {weight: self.stored.source(weight, special) for weight in weights}
        # Rounding the embeddings adds up to a quarter to the features' error, and saves little.
        first = next(n for n, node in enumerate(main.nodes) if isinstance(node.op, ops.Linear))
        for weight in Graph(main.nodes[: first + 1]).find(Weight):
            sources[weight] = replace(sources[weight], quant=sources[weight].dtype)
        self.tower = Model({}, graphs, sources, longest, source_rows=longest)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What is particular to a family in an mmproj file, under transformers' keys."""

    whole: Mapping[str, Any]
    vision: Mapping[str, Any] = field(default_factory=dict)
    text: Mapping[str, Any] = field(default_factory=dict)
    processor: Mapping[str, Any] = field(default_factory=dict)
    names: Names


@dataclass(frozen=True)
class Family:
    vision: Callable[[StoredTower], Vision]
    model_types: tuple[str, ...]  # as in config.json
    names: Names  # in a folder
    projector_type: str  # as in an mmproj file
    gguf_types: tuple[str, ...]  # of the language models that go with it
    marker: str  # a token that they all have
    # Takes the file's "clip.vision." metadata and its tensors, the language model's metadata, and
    # a function that gives a token's id, or -1.
    from_gguf: Callable[[Config, Tensors, Config, Callable[[str], int]], Settings]


def _batch(ids: np.ndarray, sizes: Sequence[int], inputs: Mapping[str, Floats]) -> RaggedBatch:
    positions = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
    offsets, rows = indices(accumulate(sizes, initial=0)), np.arange(len(ids), dtype=np.int32)
    return RaggedBatch(ids.astype(np.int32), positions, offsets, rows, inputs)


def _joined(parts: Sequence[dict[str, Floats]]) -> dict[str, Floats]:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
