"""Tiny random encoders and encoder-decoders with awkward sizes, beside transformers' own."""

import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers

import unpad
from tests.support.zoo import scratch_folder

VOCAB = 211
BERT = dict(
    hidden_size=72, num_attention_heads=3, num_hidden_layers=2, intermediate_size=100,
    max_position_embeddings=330,
)  # fmt: skip
ROBERTA = dict(BERT, type_vocab_size=1, pad_token_id=1)
SEQ2SEQ = dict(
    d_model=64, encoder_layers=2, decoder_layers=3, encoder_attention_heads=2,
    decoder_attention_heads=4, encoder_ffn_dim=96, decoder_ffn_dim=70, pad_token_id=1,
    eos_token_id=2, bos_token_id=0, decoder_start_token_id=2,
)  # fmt: skip
T5 = dict(
    d_model=64, d_kv=20, num_heads=3, d_ff=90, num_layers=3, num_decoder_layers=2, eos_token_id=2,
    decoder_start_token_id=0,
)  # fmt: skip

# name: (model type, config)
ENCODERS = {
    "bert": ("bert", BERT),
    "roberta": ("roberta", ROBERTA),
    "xlm-roberta": ("xlm-roberta", dict(ROBERTA, hidden_act="gelu_new")),
}
ENCODER_DECODERS = {
    "t5": ("t5", T5),
    "flan-t5": (
        "t5",
        dict(
            T5,
            feed_forward_proj="gated-gelu",
            tie_word_embeddings=False,
            relative_attention_num_buckets=12,
            relative_attention_max_distance=21,
        ),
    ),
    "mt5": ("mt5", T5),
    "bart": ("bart", dict(SEQ2SEQ, max_position_embeddings=330, forced_bos_token_id=0)),
    "marian": (
        "marian",
        dict(
            SEQ2SEQ,
            max_position_embeddings=330,
            scale_embedding=True,
            activation_function="swish",
            decoder_start_token_id=1,
            forced_eos_token_id=2,
        ),
    ),
}
# As large-v3-turbo and the distilled models: 128 mel bins, and fewer decoder layers.
WHISPER = ("whisper", dict(SEQ2SEQ, num_mel_bins=128, encoder_layers=3, decoder_layers=1))


@dataclass
class TinyEncoder:
    folder: Path
    model: transformers.PreTrainedModel

    def llm(self, **arguments):
        plain = dict(kv_dtype="float32", threads=1, device="cpu", memory="1GiB")
        return unpad.LLM(self.folder, **plain | arguments)

    def generate(self, ids, **options):
        """Each output's ids, without the decoder's start token or padding."""
        rows = self.model.generate(torch.tensor([ids]), **options)[:, 1:].tolist()
        end = self.model.config.eos_token_id
        return [row[: row.index(end) + 1] if end in row else row for row in rows]


@cache
def tiny(name):
    if name in ENCODERS:
        return build(transformers.AutoModel, *ENCODERS[name])
    return build(transformers.AutoModelForSeq2SeqLM, *ENCODER_DECODERS[name])


def build(auto_class, model_type, config, generation=(), **changes):
    """Every weight is random, norms and biases too, so that none can be dropped unnoticed."""
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    values = copy.deepcopy({"vocab_size": VOCAB, **config, **changes})
    forced = {key: values.pop(key) for key in [*values] if key.startswith("forced_")}
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **values)).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1 or name == "final_logits_bias":
                tensor.add_(0.2 * torch.randn_like(tensor))
            elif model_type != "marian" or "embed_positions" not in name:
                gain = 0.4 if name.endswith((".q.weight", "shared.weight")) else 1.2
                tensor.normal_(0, gain * tensor[0].numel() ** -0.5)
                if "relative_attention_bias" in name:
                    tensor.normal_()
    if model.can_generate():
        for key, value in (forced | dict(generation)).items():
            setattr(model.generation_config, key, value)
    folder = scratch_folder()
    model.save_pretrained(folder)
    return TinyEncoder(folder, model)


def source_ids(length, seed=0):
    """No special token is among them."""
    generator = torch.Generator().manual_seed(1000 * seed + length)
    return torch.randint(4, VOCAB, (length,), generator=generator).tolist()
