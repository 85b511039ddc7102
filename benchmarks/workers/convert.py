"""Makes a peer's int8 model: python -m benchmarks.workers.convert RECIPE SOURCE TARGET INPUTS

INPUTS is a JSON file of the workload's own inputs. Static quantisation calibrates on them, which
can only help the peer.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.workers import audio, loading

CALIBRATION_TEXTS, CALIBRATION_CLIPS = 100, 2


def ctranslate2(source: Path, target: Path, inputs: list[str]) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(source)).convert(str(target), quantization="int8")
    _copy_preprocessors(source, target)


def onnx_bert(source: Path, target: Path, inputs: list[str]) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    target.mkdir()
    _copy_preprocessors(source, target)
    exported, fused = target / "exported.onnx", target / "fused-float32.onnx"
    config = _export_bert(source, exported)
    graph = optimize_model(str(exported), "bert", config.num_attention_heads, config.hidden_size)
    graph.save_model_to_file(str(fused))
    _quantise_onnx(fused, target / "fused.onnx")
    exported.unlink()
    fused.unlink()


def onnx_whisper(source: Path, target: Path, inputs: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        floats = Path(scratch) / "float32"
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        folders = ["--input", str(source), "--output", str(floats), "--cache_dir", scratch]
        options = ["-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *folders, *options], check=True)
        shutil.copytree(floats, target, ignore=shutil.ignore_patterns("*.onnx*"))
        for graph in floats.glob("*.onnx"):
            _quantise_onnx(graph, target / graph.name)
    _encode_one_row(target / "encoder.onnx")


def openvino_bert(source: Path, target: Path, inputs: list[str]) -> None:
    _export_openvino(source, target, "feature-extraction", "--library", "transformers")
    examples = [
        {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        for ids, mask in _each_tokenised(source, inputs[:CALIBRATION_TEXTS])
    ]
    _quantise_activations(target, "openvino_model", examples)


def openvino_bart(source: Path, target: Path, inputs: list[str]) -> None:
    _export_openvino(source, target, "text2text-generation-with-past")
    examples = [
        {"input_ids": ids, "attention_mask": mask} for ids, mask in _each_tokenised(source, inputs)
    ]
    _quantise_activations(target, "openvino_encoder_model", examples)


def openvino_whisper(source: Path, target: Path, inputs: list[str]) -> None:
    _export_openvino(source, target, "automatic-speech-recognition-with-past")
    examples = [audio.features([path]) for path in inputs[:CALIBRATION_CLIPS]]
    _quantise_activations(target, "openvino_encoder_model", examples)


def _copy_preprocessors(source: Path, target: Path) -> None:
    for name in ("tokenizer.json", "preprocessor_config.json", "generation_config.json"):
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def _each_tokenised(source: Path, texts: list[str]) -> list[tuple[Any, Any]]:
    encodings = loading.tokenizer(str(source), 512).encode_batch(texts)
    return [loading.padded([encoding.ids], 0) for encoding in encodings]


def _export_bert(source: Path, target: Path) -> Any:
    """Write the graph, and return the config.

    ONNX Runtime's optimiser does not recognise transformers 5's attention, so this writes the fused
    operator itself.
    """
    import torch
    from transformers import AutoModel

    bert = AutoModel.from_pretrained(source)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, states: Any, *others: Any) -> Any:
            return states.clone()  # tracing needs only the shape

        @staticmethod
        def symbolic(graph: Any, states: Any, *others: Any) -> Any:
            heads = bert.config.num_attention_heads
            node = graph.op("com.microsoft::Attention", states, *others, num_heads_i=heads)
            return node.setType(states.type())

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = bert

        def forward(self, ids: Any, mask: Any, types: Any) -> Any:
            states, mask = bert.embeddings(ids, types), mask.int()
            for layer in bert.encoder.layer:
                own = layer.attention.self
                weights = torch.cat([own.query.weight, own.key.weight, own.value.weight]).T
                biases = torch.cat([own.query.bias, own.key.bias, own.value.bias])
                mixed = Attention.apply(states, weights, biases, mask)
                states = layer.feed_forward_chunk(layer.attention.output(mixed, states))
            return states

    names = ["input_ids", "attention_mask", "token_type_ids"]
    torch.onnx.export(
        Encoder().eval(),
        tuple(torch.ones(2, 8, dtype=torch.int64) for _ in names),
        target,
        input_names=names,
        output_names=["states"],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in [*names, "states"]},
        opset_version=17,
        dynamo=False,
    )
    return bert.config


def _quantise_onnx(source: Path, target: Path) -> None:
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(
        source,
        target,
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        reduce_range=True,  # without VNNI, sums of full-range products saturate
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
    )


def _encode_one_row(path: Path) -> None:
    """Encode the first row and repeat the results: ONNX Runtime GenAI sends a copy for each beam.

    That takes a fifth of the time with five beams, and suits only batches of one clip.
    """
    import onnx
    from onnx.helper import make_node

    model = onnx.load(path)
    graph, outputs = model.graph, [output.name for output in model.graph.output]
    (features,) = (given.name for given in graph.input)
    renamed = {name: f"{name}.first" for name in (features, *outputs)}
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    nodes = [
        make_node("Constant", [], ["first"], value_ints=[0]),
        make_node("Gather", [features, "first"], [renamed[features]]),
        make_node("Shape", [features], ["rows"], end=1),
        make_node("Expand", ["first", "rows"], ["firsts"]),
        *graph.node,
        *(make_node("Gather", [renamed[name], "firsts"], [name]) for name in outputs),
    ]
    graph.CopyFrom(
        onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    onnx.save(model, path)


def _export_openvino(source: Path, target: Path, task: str, *flags: str) -> None:
    """Write float32 graphs in `target`'s folder `dynamic`."""
    export = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    options = ["--model", str(source), "--task", task, "--weight-format", "fp32", *flags]
    subprocess.run([*export, *options, str(target / "dynamic")], check=True)
    _copy_preprocessors(source, target)


def _quantise_activations(target: Path, encoder: str, examples: list[Any]) -> None:
    """Give `dynamic` int8 weights, and add `static`, whose encoder has calibrated activations."""
    import nncf
    import openvino

    dynamic, static, floats = target / "dynamic", target / "static", target / "float32"
    dynamic.rename(floats)
    shutil.copytree(floats, dynamic, ignore=shutil.ignore_patterns("*_model.*"))
    read = openvino.Core().read_model
    for graph in floats.glob("*_model.xml"):
        openvino.save_model(nncf.compress_weights(read(graph)), dynamic / graph.name, False)
    ignore = shutil.ignore_patterns(f"{encoder}.*")
    shutil.copytree(dynamic, static, ignore=ignore, copy_function=os.link)
    calibrated = nncf.quantize(
        read(floats / f"{encoder}.xml"),
        nncf.Dataset(examples),
        subset_size=len(examples),
        model_type=nncf.ModelType.TRANSFORMER,
    )
    openvino.save_model(calibrated, static / f"{encoder}.xml", False)
    shutil.rmtree(floats)


if __name__ == "__main__":
    recipe, source, target, inputs = sys.argv[1:]
    globals()[recipe](Path(source), Path(target), json.loads(Path(inputs).read_text()))
