"""What a folder's `quantization_config` says about how its weights are stored."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from unpad.errors import CheckpointError, UnsupportedError

CONFIG_KEYS = ("quantization_config", "compression_config")

_JSON_TYPES = {
    bool: "true or false",
    int: "a whole number",
    str: "text",
    list: "a list",
    dict: "an object",
}
_READ = "FP8, MXFP4, ModelOpt, compressed-tensors, GPTQ, AWQ and AutoRound"
_COMPRESSED_FORMATS = (
    "dense", "fakequant", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized",
    "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
_AUTO_ROUND_FORMATS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}


@dataclass(frozen=True)
class Scheme:
    bits: int
    block: tuple[int, int]  # the outputs and inputs that share a scale; 0 is all of them
    is_float: bool = False
    symmetric: bool = True
    act_order: bool = False
    # The layers that it is for, in compressed-tensors. With neither, it is for any.
    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()
    is_default: bool = True


@dataclass(frozen=True)
class Settings:
    method: str  # "gptq", "gptq_v2" and "awq" are layouts of `qweight`
    schemes: tuple[Scheme, ...] = ()  # a layer has the first that fits its shapes
    scale_suffix: str = "_scale"  # the one to name if a weight has no scale

    def schemes_for(self, weight: str) -> list[Scheme]:
        """As in compressed-tensors, a layer's name wins over a pattern, and that over a class."""
        if len(self.schemes) == 1 or self.method != "compressed-tensors":
            return list(self.schemes)
        layer = weight.removesuffix(".weight")
        return (
            [it for it in self.schemes if layer in it.names]
            or [it for it in self.schemes if any(p.match(layer) for p in it.patterns)]
            # Targets may use the names that transformers gives layers in memory.
            or sorted(self.schemes, key=lambda it: not it.is_default)
        )


@dataclass(frozen=True)
class _Section:
    """A JSON object, read through getters that check types. Null counts as absent."""

    source: str
    values: Mapping[str, Any]

    def get(self, key: str, default: Any) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if type(value) is not type(default):
            raise self.invalid(key, _JSON_TYPES[type(default)])
        return value

    def section(self, key: str) -> "_Section":
        return _Section(self.source, self.get(key, {}))

    def sections(self, key: str) -> list["_Section"]:
        outer = self.section(key)
        return [outer.section(name) for name in outer.values]

    def number(self, key: str, default: int | None, least: int, most: int = 1 << 24) -> int:
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most:,}")
        return value

    def group_size(self, default: int | None) -> int:
        if not (size := self.number("group_size", default, -1)):
            raise self.invalid("group_size", "positive, or -1 for whole rows")
        return max(size, 0)

    def block(self, key: str, default: tuple[int, int] | None) -> tuple[int, int]:
        value = self.values.get(key) or default
        match value.split("x") if isinstance(value, str) else value:
            case [rows, columns] if re.fullmatch(r"([1-9]\d{0,7} ){2}", f"{rows} {columns} "):
                return int(rows), int(columns)
        raise self.invalid(key, "two positive whole numbers")

    def invalid(self, key: str, expected: str) -> CheckpointError:
        found = "missing" if self.values.get(key) is None else f"{self.values[key]!r:.80}"
        return CheckpointError(
            f"{self.source}: {key:.80} in its quantization_config is {found}; it must be {expected}"
        )

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.source} is quantised with {what:.120}, which unpad does not read (it reads "
            f"{_READ}); use the unquantised checkpoint with quant=, or a GGUF file"
        )


def read_settings(source: str, config: Mapping[str, Any]) -> Settings | None:
    """None for a checkpoint that is not quantised. Refuses methods that are not read."""
    text = config.get("text_config")
    places = product((config, text if isinstance(text, dict) else {}), CONFIG_KEYS)
    if not (values := next((place[key] for place, key in places if place.get(key)), None)):
        if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
            raise _Section(source, mlx).unsupported("MLX")
        return None
    if not isinstance(values, dict):
        raise CheckpointError(f"{source}: quantization_config is {values!r:.80}, not an object")
    section = _Section(source, values)
    method = section.get("quant_method", "").lower()
    if not method and (values.get("load_in_4bit") or values.get("load_in_8bit")):
        method = "bitsandbytes"
    elif not method:
        method = "modelopt" if "quant_algo" in values else "MLX" if "quantization" in config else ""
    if method not in _METHODS:
        raise section.unsupported(method or "an unknown method")
    return _METHODS[method](section)


def _by_tensor_or_channel(*, is_float: bool) -> tuple[Scheme, ...]:
    return Scheme(8, (1, 0), is_float), Scheme(8, (0, 0), is_float)


def _fp8(section: _Section) -> Settings:
    block = section.block("weight_block_size", (128, 128))
    schemes = (
        Scheme(8, block, True),
        Scheme(8, (1, 32), True),
        *_by_tensor_or_channel(is_float=True),
    )
    return Settings("fp8", schemes, "_scale_inv")


def _fbgemm(section: _Section) -> Settings:
    return Settings("fp8", _by_tensor_or_channel(is_float=True))


def _modelopt(section: _Section) -> Settings:
    algorithm = section.get("quant_algo", "")
    if re.search("AWQ|INT4|INT8|SVD", algorithm):
        raise section.unsupported(f"ModelOpt's {algorithm}")
    return Settings("modelopt", _fp8(section).schemes)


def _gptq(section: _Section) -> Settings:
    form = section.get("checkpoint_format", section.get("format", "gptq")).lower()
    if form not in ("gptq", "gptq_v2") or section.get("is_marlin_format", False):
        raise section.unsupported(f"GPTQ in the {form if 'gptq' not in form else 'marlin'} format")
    return _packed(form, section, section.get("sym", True), section.sections("dynamic"))


def _awq(section: _Section) -> Settings:
    version = section.get("version", section.get("format", "gemm")).lower()
    backend = section.get("backend", "").lower()
    if version not in ("gemm", "exllama", "ipex") or backend == "llm-awq":
        raise section.unsupported(f"AWQ in the {backend if version == 'gemm' else version} format")
    names = {"w_bit": "bits", "q_group_size": "group_size"}  # in quant_config.json
    values = {"bits": 4} | {names.get(key, key): value for key, value in section.values.items()}
    return _packed("awq", replace(section, values=values), False, section.sections("dynamic"))


def _auto_round(section: _Section) -> Settings:
    form = section.get("packing_format", "auto_round:auto_gptq")
    if form not in _AUTO_ROUND_FORMATS or not section.get("data_type", "int").startswith("int"):
        raise section.unsupported(f"AutoRound's {section.get('data_type', 'int')} in {form}")
    layers = [it for it in section.sections("extra_config") if it.get("bits", 8) <= 8]
    return _packed(_AUTO_ROUND_FORMATS[form], section, section.get("sym", True), layers)


def _packed(form: str, section: _Section, symmetric: bool, overrides: list[_Section]) -> Settings:
    """Some layers may have other settings. Their shapes show which, so patterns are not needed."""
    if rotation := next((k for k, v in section.values.items() if "rotation" in k and v), None):
        raise section.unsupported(f"rotated weights ({rotation})")
    bits, group = section.number("bits", None, 2, 8), section.group_size(128)
    symmetric = symmetric and all(it.get("sym", True) for it in overrides)
    act_order = section.get("desc_act", False) and not section.get("static_groups", False)
    sizes = [(it.number("bits", bits, 2, 8), it.group_size(group or -1)) for it in overrides]
    schemes = tuple(
        Scheme(bits, (1, group), symmetric=symmetric, act_order=act_order)
        for bits, group in dict.fromkeys([(bits, group), *sizes])
    )
    if form == "awq" and (other := {it.bits for it in schemes} - {4}):
        raise section.unsupported(f"AWQ in {min(other)} bits")
    return Settings(form, schemes)


def _compressed_tensors(section: _Section) -> Settings:
    if (sparse := section.section("sparsity_config").get("format", "dense")) != "dense":
        raise section.unsupported(f"compressed-tensors' {sparse} format")
    for transform in section.section("transform_config").sections("config_groups"):
        for use in transform.get("apply", []):
            if not (isinstance(use, dict) and str(use.get("location")).startswith("weight_")):
                raise section.unsupported("compressed-tensors' transforms of activations")
    if "quantization_config" in section.values:  # where its first versions put the rest
        section = section.section("quantization_config")
    groups = section.sections("config_groups")
    for part in (section, *groups):
        if (form := part.get("format", "dense")) not in _COMPRESSED_FORMATS:
            raise section.unsupported(f"compressed-tensors' {form} format")
    schemes = tuple(_compressed_scheme(group) for group in groups if group.get("weights", {}))
    return Settings("compressed-tensors", schemes)


def _compressed_scheme(group: _Section) -> Scheme:
    weights, targets = group.section("weights"), [str(it) for it in group.get("targets", [])]
    size = weights.get("group_size", 0)
    match weights.get("strategy", "group" if size > 0 else "channel" if size else "tensor"):
        case "tensor":
            block = 0, 0
        case "channel":
            block = 1, 0
        case "group" | "tensor_group":
            block = 1, weights.group_size(None)
        case "block":
            block = weights.block("block_structure", None)
        case _:
            raise weights.invalid("strategy", "tensor, channel, group, tensor_group or block")
    try:
        patterns = tuple(re.compile(it[3:]) for it in targets if it.startswith("re:"))
    except (re.error, RecursionError, OverflowError) as error:
        raise group.invalid("targets", "names and valid regular expressions") from error
    return Scheme(
        weights.number("num_bits", 8, 1, 8),
        block,
        is_float=weights.get("type", "int").lower() == "float",
        symmetric=weights.get("symmetric", True),
        act_order=weights.values.get("actorder") in (True, "group", "dynamic"),
        names=frozenset(targets),
        patterns=patterns,
        is_default="Linear" in targets,
    )


_METHODS: dict[str, Callable[[_Section], Settings]] = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "mxfp4": lambda section: Settings("mxfp4"),
    "modelopt": _modelopt,
    "modelopt_mixed": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
}
