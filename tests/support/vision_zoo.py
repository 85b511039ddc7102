"""A small random model of every family that takes images, with a tokenizer and a chat template.

`seeing("idefics3")` has a folder, `llm()`, and transformers' answers. `picture(w, h)` is an image.
"""

import copy
import json
from dataclasses import dataclass
from functools import cache

import numpy as np
import tokenizers
from PIL import Image

from tests.support.zoo import EXPERTS, GEMMA, LLAMA, ZOO, Tiny, randomise, scratch_folder

VOCAB = 352
SPECIAL = (
    *("<pad>", "<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>"),
    *("<global-img>", "<end_of_utterance>"),
    *(f"<row_{y}_col_{x}>" for y in range(1, 7) for x in range(1, 7)),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image>", "<|image|>", "<image|>", "<|audio|>", "<|video|>"),
)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HALVES = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)
SIGLIP = dict(
    hidden_size=64,
    intermediate_size=80,
    num_hidden_layers=2,
    num_attention_heads=4,
    image_size=32,
    patch_size=8,
)


@dataclass(frozen=True)
class Family:
    config: dict
    image_processor: str
    processor: dict
    written: str  # by the chat template, for an image


# A tile has 16 patches and 4 image rows. An image has up to 3 x 3 tiles, and one of the whole.
IDEFICS3 = Family(
    dict(
        model_type="idefics3",
        text_config=dict(LLAMA, model_type="llama"),
        vision_config=SIGLIP,
        scale_factor=2,
        image_token_id=SPECIAL.index("<image>"),
    ),
    "Idefics3ImageProcessorPil",
    dict(HALVES, size={"longest_edge": 96}, max_image_size={"longest_edge": 32}),
    "<image>",
)
QWEN_TOWER = dict(
    depth=3,
    hidden_size=48,
    intermediate_size=80,
    num_heads=2,
    patch_size=8,
    out_hidden_size=LLAMA["hidden_size"],
    num_position_embeddings=25,
)
# What image rows attend to in the last layer changes no answer, so a global one comes earlier too.
DEEPER = dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2)
GEMMA4_TOWER = dict(
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=24,
    patch_size=4,
    position_embedding_size=256,
)


def _qwen(model_type, text, sections, **tower):
    """An image row is 16 x 16 pixels, and an image has about 4 to 40."""
    rope = dict(rope_type="default", rope_theta=500.0, mrope_section=sections)
    if model_type.startswith("qwen3_5"):
        rope["partial_rotary_factor"] = 0.5
    config = dict(
        model_type=model_type,
        text_config=dict(text, rope_parameters=rope),
        vision_config=QWEN_TOWER | tower,
        image_token_id=SPECIAL.index("<|image_pad|>"),
        video_token_id=SPECIAL.index("<|video_pad|>"),
    )
    processor = dict(HALVES, patch_size=8, size={"shortest_edge": 1024, "longest_edge": 10240})
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    return Family(config, "Qwen2VLImageProcessorPil", processor, written)


def _gemma4(text, model_type="gemma4", tower=GEMMA4_TOWER, **changes):
    """An image has up to 70 image rows, more than the window."""
    config = dict(
        model_type=model_type,
        text_config=text,
        vision_config=tower | changes,
        **{f"{it}_token_id": SPECIAL.index(f"<|{it}|>") for it in ("image", "audio", "video")},
    )
    processor = dict(patch_size=4, max_soft_tokens=70, image_mean=[0] * 3, image_std=[1] * 3)
    return Family(config, "Gemma4ImageProcessorPil", processor, "<|image|>")


FAMILIES = {
    "idefics3": IDEFICS3,
    "qwen3_vl": _qwen(
        "qwen3_vl", dict(LLAMA, num_hidden_layers=3), [4, 2, 2], deepstack_visual_indexes=[0, 1]
    ),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe", LLAMA | EXPERTS, [3, 3, 2], deepstack_visual_indexes=[1, 2]
    ),
    "qwen3_5": _qwen("qwen3_5", ZOO["qwen3_5"][1], [3, 3, 2]),
    "qwen3_5_moe": _qwen("qwen3_5_moe", ZOO["qwen3_5_moe"][1], [3, 3, 2]),
    # 16 image rows, which see each other.
    "gemma3": Family(
        dict(
            model_type="gemma3",
            text_config=dict(ZOO["gemma3"][1], **DEEPER, final_logit_softcapping=None),
            vision_config=dict(SIGLIP, image_size=64, vision_use_head=False),
            mm_tokens_per_image=16,
            image_token_index=SPECIAL.index("<image_soft_token>"),
        ),
        "Gemma3ImageProcessorPil",
        dict(HALVES, size={"height": 64, "width": 64}, image_seq_length=16),
        "<start_of_image>",
    ),
    # As the small published models, and as the large ones, whose image rows see each other.
    "gemma4": _gemma4(
        dict(ZOO["gemma4"][1], vocab_size_per_layer_input=VOCAB), use_clipped_linears=True
    ),
    "gemma4_moe": _gemma4(
        dict(ZOO["gemma4_moe"][1], **DEEPER, use_bidirectional_attention="vision"), standardize=True
    ),
    "gemma4_unified": _gemma4(
        dict(GEMMA, **DEEPER, global_head_dim=32, sliding_window=75),
        "gemma4_unified",
        dict(patch_size=4, mm_embed_dim=64, output_proj_dims=64, mm_posemb_size=80),
    ),
}


@dataclass(frozen=True)
class Seeing(Tiny):
    image_processor: object = None
    tokenizer: object = None

    def inputs(self, messages):
        """What transformers' processor gives its model. Image parts hold PIL images."""
        parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.process(text, images)

    def process(self, text, images):
        import transformers

        kind = self.model.config.model_type
        if kind == "idefics3" or not images:
            processor = transformers.Idefics3Processor(self.image_processor, self.tokenizer, 4)
            return processor(text=text, images=images or None, return_tensors="pt")
        # The other processors need torchvision, for videos. This is what they do to the text.
        inputs = dict(self.image_processor(images=images, return_tensors="pt"))
        if kind == "gemma3":
            del inputs["num_crops"]
            mark, rows = "<start_of_image>", "<image_soft_token>" * 16
            texts = [f"\n\n{mark}{rows}<end_of_image>\n\n"] * len(images)
        elif kind.startswith("gemma4"):
            if kind == "gemma4_unified":
                inputs |= _merged_patches(inputs["pixel_values"], inputs["image_position_ids"])
            mark, counts = "<|image|>", inputs.pop("num_soft_tokens_per_image")
            texts = [f"<|image>{mark * int(count)}<image|>" for count in counts]
        else:
            mark = "<|image_pad|>"
            texts = [mark * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]]
        text = "".join(a + b for a, b in zip(text.split(mark), [*texts, ""], strict=True))
        ids = self.tokenizer(text, return_tensors="pt")["input_ids"]
        types = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
        return inputs | {"input_ids": ids, types: (ids == self.model.config.image_token_id).long()}

    def answer(self, messages, max_tokens=8):
        """transformers' greedy ids, and the logits that each was chosen from."""
        inputs = self.inputs(messages)
        output = self.model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return ids, np.concatenate([row.numpy() for row in output.logits])


def _merged_patches(patches, places):
    """The unified processor needs torchvision. It is Gemma 4's, with 3 x 3 patches as one."""
    pixels = patches.new_zeros(len(patches), 70, 3, 4, 3, 4, 3)
    merged = places.new_full((len(patches), 70, 2), -1)
    for image, (own, at) in enumerate(zip(patches, places, strict=True)):
        own, (x, y) = own[at[:, 0] >= 0], at[at[:, 0] >= 0].T
        row = y // 3 * (x.max() // 3 + 1) + x // 3
        pixels[image, row, y % 3, :, x % 3] = own.reshape(-1, 4, 4, 3)
        merged[image, row, 0], merged[image, row, 1] = x // 3, y // 3
    return {"pixel_values": pixels.flatten(2), "image_position_ids": merged}


def picture(width, height, seed=0):
    """Smooth, with some noise, so that both the resizing filter and the crops matter."""
    generator = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(generator.integers(216, size=(4, 5, 3), dtype=np.uint8))
    noise = generator.integers(40, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(np.asarray(coarse.resize((width, height), 2)) + noise)


def asking(*parts):
    """A conversation of one message, from texts and images."""
    content = [
        {"type": "text", "text": it} if isinstance(it, str) else {"type": "image", "image": it}
        for it in parts
    ]
    return [{"role": "user", "content": content}]


@cache
def seeing(name="idefics3"):
    return build(FAMILIES[name])


def build(family):
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    values = copy.deepcopy(family.config)
    plain = dict(vocab_size=VOCAB, bos_token_id=None, eos_token_id=None, pad_token_id=0)
    values["text_config"] = plain | values["text_config"]
    config = transformers.AutoConfig.for_model(values.pop("model_type"), **values)
    model = transformers.AutoModelForImageTextToText.from_config(config).float().eval()
    randomise(model, config.text_config.model_type)
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):  # so that some values are clamped
            tensor.uniform_(1.5, 2.5).mul_(1 if name.endswith("max") else -1)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.normal_(1, 0.5)
    folder, tokenizer = scratch_folder(), _tokenizer(TEMPLATE.replace("IMAGE", family.written))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    image_processor = getattr(transformers, family.image_processor)(**family.processor)
    (folder / "preprocessor_config.json").write_text(json.dumps(family.processor))
    return Seeing(folder, model, image_processor, tokenizer)


def _tokenizer(template):
    """A token for each byte, and one for a blank line."""
    import transformers

    byte_level = tokenizers.pre_tokenizers.ByteLevel
    words = [*SPECIAL, *sorted(byte_level.alphabet()), "ĊĊ"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: n for n, word in enumerate(words)}, [("Ċ", "Ċ")])
    )
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.add_tokens([f"w{n}w" for n in range(len(words), VOCAB)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, pad_token="<pad>"
    )
