"""Whisper: two convolutions over log-mel frames, then an encoder-decoder with norms first."""

from unpad.graph import Builder, Graph, Value
from unpad.models.architecture import Architecture
from unpad.models.config import MAX_HEADS, Config
from unpad.models.seq2seq import EPSILON, Layers


def build_encoder(c: Config) -> Graph:
    g, layers = Builder("model.encoder"), Layers(c, norm_first=True, key_bias=False)
    x = _convolutions(g, c)
    x = g.add(x, g.positions("embed_positions", _source_rows(c), x.width))
    return layers.write_source(g, g.layer_norm("layer_norm", layers.encode(g, x), EPSILON))


def build(c: Config) -> Graph:
    g, width, vocab_size = Builder("model.decoder"), c.size("d_model"), c.size("vocab_size")
    x = g.embed("embed_tokens", vocab_size, width)
    x = g.add(x, g.positions("embed_positions", _context(c), width))
    x = g.layer_norm("layer_norm", Layers(c, norm_first=True, key_bias=False).decode(g, x), EPSILON)
    tied = c.flag("tie_word_embeddings", True)
    return Builder(nodes=g.nodes).head("proj_out", x, vocab_size, tied=tied)


def _convolutions(g: Builder, c: Config) -> Value:
    """Both have three taps, and the second a stride of 2. So row t depends on frames 2t - 2 to
    2t + 2 alone, and takes those as its input."""
    width, mels = c.size("d_model"), c.size("num_mel_bins", 80, most=MAX_HEADS)
    frames = g.input("frames", 5 * mels)
    windows = [g.columns(frames, tap * mels, (tap + 3) * mels) for tap in range(3)]
    before, at, after = (
        g.activation("gelu", g.convolve_window("conv1", window, width, 3)) for window in windows
    )
    before = g.gate("relu", g.input("after_first", 1), before)  # the second one pads with zeros
    return g.activation(
        "gelu", g.convolve_window("conv2", g.concat(g.concat(before, at), after), width, 3)
    )


def _source_rows(c: Config) -> int:
    return c.size("max_source_positions", 1500, most=1 << 16)


def _context(c: Config) -> int:
    return c.size("max_target_positions", 448)


ARCHITECTURE = Architecture(
    model_type="whisper",
    class_name="WhisperForConditionalGeneration",
    build=build,
    build_encoder=build_encoder,
    source_rows=_source_rows,
    context=_context,
)
