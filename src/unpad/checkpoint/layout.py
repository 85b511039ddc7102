"""Which of a folder's or repository's files make up the checkpoint, judged by their names."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from unpad.checkpoint.gguf import split_names
from unpad.errors import CheckpointError, UnsupportedError

PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# Read where there is no other tokenizer; the first that is present counts.
MISTRAL_TOKENIZERS = ("tekken.json", *(f"tokenizer.model.v{n}" for n in ("7m1", 7, 3, 2, 1)))
LEGACY_VOCABULARIES = ("vocab.txt", "spiece.model")  # BERT's and T5's
# Where GPTQ, AWQ and ModelOpt checkpoints describe themselves, if config.json does not.
QUANTISATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # PEFT's
RUN_RECORD, RUN_ADAPTER = "training.json", "adapter"  # in the output folder of `unpad train`
# Read for a model that takes images.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Marian's tokenizer, and sentence-transformers' description of a model.
_ENCODER_FILE = re.compile(
    r"source\.spm|modules\.json|sentence_bert_config\.json|config_sentence_transformers\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
# Draft heads, adapters and bare vocabularies, as GGUF's naming convention and llama.cpp mark them.
_SIDECAR = re.compile(r"(^|/)(mtp|dflash|dspark|eagle3)-[^/]*$|-(lora|vocab)$")
# These words may mark a companion file, or a whole model that has such a head or was made with one.
_MAYBE_SIDECAR = re.compile(
    r"(?<![a-z])(mtp|nextn|dflash|dspark|eagle3|draft|imat(?:rix)?)(?![a-z])"
)
# Families that transformers implements itself, so that their `auto_map` is only a leftover.
_NATIVE_MODEL_TYPE = re.compile(
    r"llama.*|gpt2|gpt_.+|gptj|mistral.*|mixtral|ministral.*|qwen\d.*|phi\d?|phimoe|gemma.*"
    r"|mamba2?|falcon.*|bloom|mpt|granite.*|olmo.*|smollm\d|stablelm|starcoder2|deepseek_v\d"
    r"|nemotron_h|lfm2.*|glm4_moe_lite|muse_glimmer.*|m?t5|bart|marian|whisper"
    r"|idefics3|smolvlm"
)


def side_files(files: Collection[str]) -> list[str]:
    """The configuration and tokenizer files that are read."""
    wanted = _SIDE_FILES + (() if "tokenizer.json" in files else ("vocab.json", "merges.txt"))
    if "tokenizer.json" not in files and "vocab.json" not in files:
        wanted += ("tokenizer.model",)
    return [name for name in wanted if name in files]


def mistral_tokenizer(files: Collection[str]) -> list[str]:
    """One more file that is read. Stored batch jobs hash `side_files`, so that list is fixed."""
    if has_tokenizer(files):
        return []
    return [name for name in MISTRAL_TOKENIZERS if name in files][:1]


def encoder_files(files: Collection[str]) -> list[str]:
    """More files that are read, which only embedding models and encoder-decoders have."""
    legacy = () if "tokenizer.json" in files else LEGACY_VOCABULARIES
    return sorted(name for name in files if name in legacy or _ENCODER_FILE.fullmatch(name))


def has_vision(config: Mapping[str, Any]) -> bool:
    return config.get("vision_config") is not None


def is_mmproj(name: str) -> bool:
    base = name.rpartition("/")[2].lower()
    return "mmproj" in base and base.endswith(".gguf") and not base.startswith(".")


def gguf_models(files: Collection[str]) -> list[str]:
    """The first part of each GGUF file that may be a whole model."""
    models = {split_names(name)[0] for name in files if _is_gguf_model(name)}
    return sorted(name for name in models if not _SIDECAR.search(_stem(name)))


def _safetensors_candidates(files: Collection[str]) -> list[str]:
    for standard in ("model.safetensors", "model.safetensors.index.json"):
        if standard in files:
            return [standard]
    top = [name for name in files if "/" not in name and not name.startswith((".", "adapter_"))]
    indexes = [name for name in top if name.endswith(".safetensors.index.json")]
    return sorted(indexes or (name for name in top if name.endswith(".safetensors")))


def is_adapter(files: Collection[str]) -> bool:
    """Whether they hold a PEFT adapter, and no model."""
    return ADAPTER_CONFIG in files and not (_safetensors_candidates(files) or gguf_models(files))


def is_adapter_run(files: Collection[str]) -> bool:
    """Whether they are those of a training run that saved only its adapter."""
    return RUN_RECORD in files and RUN_ADAPTER in files and is_adapter([*files, ADAPTER_CONFIG])


def choose_adapter_weights(source: str, files: Collection[str]) -> str:
    if ADAPTER_WEIGHTS in files:
        return ADAPTER_WEIGHTS
    if "adapter_model.bin" in files:
        raise pickle_error(f"{source} has only pickled weights (adapter_model.bin)")
    raise CheckpointError(f"the adapter {source} lacks {ADAPTER_WEIGHTS}")


def has_tokenizer(files: Collection[str]) -> bool:
    return not {"tokenizer.json", "vocab.json", "tokenizer.model"}.isdisjoint(files)


def choose_safetensors(source: str, files: Collection[str]) -> str:
    """The one weights file, or the index of the shards."""
    candidates = _safetensors_candidates(files)
    if len(candidates) == 1 and not re.search(r"-\d+-of-0*(?!1\.)[1-9]\d*\.", candidates[0]):
        return candidates[0]
    if candidates:
        raise CheckpointError(
            f"{source} holds {_listed(candidates)} but no model.safetensors.index.json"
        )
    if pickles := [n for n in files if n.endswith(PICKLE_SUFFIXES) and n != "training_args.bin"]:
        raise pickle_error(f"{source} has only pickled weights ({_listed(pickles)})")
    raise CheckpointError(f"{source} holds no weights: no .safetensors or .gguf file")


def choose_gguf(source: str, files: Collection[str], tag: str | None, weights: bool) -> str | None:
    """The GGUF file (its first part) that `tag` picks, or None if the checkpoint is not GGUF."""
    models = sorted({split_names(name)[0] for name in files if _is_gguf_model(name)})
    # Sidecar files end in the same tags as their model, so pick one only by its full name.
    wanted = _stem(tag or "")
    models = [n for n in models if not _SIDECAR.search(_stem(n)) or _stem(n) == wanted] or models
    if tag is None:
        has_tokenizer = "tokenizer.json" in files or "vocab.json" in files
        is_folder = "config.json" in files and _safetensors_candidates(files)
        if not models or is_folder or (has_tokenizer and not weights):
            return None
        if len(models := _least_like_sidecars(models)) > 1:
            raise CheckpointError(
                f"{source} holds several GGUF files; pick one by the end of its name, "
                f"as in {source}:{_tag(models[0])}. It has {_listed(models)}"
            )
        return models[0]
    if not models:
        raise CheckpointError(f"{source} holds no GGUF file for ':{tag}' to pick")
    # A tag matches the end of a name: "Q4_0" picks neither "IQ4_0" nor "Q4_0_4_4".
    patterns = [re.escape(wanted), rf".*[-./]{re.escape(wanted)}", rf".*_{re.escape(wanted)}"]
    for pattern in patterns:
        if matches := [name for name in models if re.fullmatch(pattern, _stem(name))]:
            matches = _least_like_sidecars(matches)
            shortest = min(matches, key=len)
            # Prefer "x-Q8_0" to "x-UD-Q8_0", but never choose between different models.
            base = _stem(shortest).removesuffix(wanted)
            if all(_stem(name).startswith(base) for name in matches):
                return shortest
            raise CheckpointError(f"'{tag}' fits several files of {source}: {_listed(matches)}")
    raise CheckpointError(f"{source} has no GGUF file for '{tag}'. It has {_listed(models)}")


def refuse_remote_code(source: str, config: Mapping[str, Any]) -> None:
    model_type = config.get("model_type")
    if config.get("auto_map") and not _NATIVE_MODEL_TYPE.fullmatch(str(model_type)):
        raise UnsupportedError(
            f"{source} (model type {model_type!r}) needs its own Python code, named by auto_map "
            "in config.json; unpad never runs remote code"
        )


def pickle_error(finding: str) -> UnsupportedError:
    return UnsupportedError(
        f"{finding}. Loading a pickle can run code, so unpad never does: convert it to safetensors"
    )


def _is_gguf_model(name: str) -> bool:
    base = name.rpartition("/")[2].lower()
    companion = "mmproj" in base or base.startswith((".", "imatrix")) or ".imatrix." in base
    return base.endswith(".gguf") and not companion


def _least_like_sidecars(names: list[str]) -> list[str]:
    marks = {name: len(_MAYBE_SIDECAR.findall(name.lower())) for name in names}
    return [name for name in names if marks[name] == min(marks.values())]


def _stem(name: str) -> str:
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name.lower())


def _tag(name: str) -> str:
    return re.split(r"[-./]", _stem(name))[-1].upper()


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return ", ".join(sorted(names)[:40]) + more
