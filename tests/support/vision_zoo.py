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

from tests.support.zoo import LLAMA, Tiny, randomise, scratch_folder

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
FAMILIES = {"idefics3": IDEFICS3}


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

        rows = 16 // self.model.config.scale_factor**2
        processor = transformers.Idefics3Processor(self.image_processor, self.tokenizer, rows)
        return processor(text=text, images=images or None, return_tensors="pt")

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
