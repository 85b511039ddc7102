"""A patched model against its unpatched twin, which sees one sequence at a time."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.packed import assert_near, offsets_of, positions_of, tiny_hybrid, tiny_mamba
from unpad.errors import OptionError, UnsupportedError
from unpad.hf import enable_packing

LENGTHS = [2, 3, 50, 9, 1, 4]


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


MAMBAS = ["mamba", "mamba2"]
HYBRIDS = ["granitemoehybrid", "qwen3_5_text", "qwen3_5_moe_text"]
HYBRIDS += ["nemotron_h", "lfm2", "lfm2_moe", "qwen3_next"]


def only(*kinds):
    return pytest.mark.parametrize("twins", kinds, indirect=True)


def twins_of(theirs):
    return enable_packing(copy.deepcopy(theirs)), theirs


@pytest.fixture(params=MAMBAS + HYBRIDS)
def twins(request):
    kind = request.param
    return twins_of(tiny_mamba(kind, use_bias=True) if kind in MAMBAS else tiny_hybrid(kind))


def documents(lengths=LENGTHS, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 50, (length,), generator=generator) for length in lengths]


def flatten(rows, **options):
    collator = transformers.DataCollatorWithFlattening(**options)
    return collator([{"input_ids": row} for row in rows])


def one_at_a_time(model, rows):
    """The logits, and the mean loss over all targets."""
    logits = [model(row[None], use_cache=False).logits[0] for row in rows]
    predictions, targets = torch.cat([x[:-1] for x in logits]), torch.cat([x[1:] for x in rows])
    return torch.cat(logits)[None], functional.cross_entropy(predictions, targets)


def everything(model, logits, loss):
    model.zero_grad()
    loss.backward()
    return [logits, loss, *(p.grad for p in model.parameters() if p.grad is not None)]


@only("mamba2")
def test_boundaries_pass_a_head_that_drops_unknown_arguments(twins):
    """As that of transformers 5.17 does."""
    ours, theirs = twins

    def drop(module, arguments, keywords):
        return arguments, {name: x for name, x in keywords.items() if name != "packing"}

    ours.backbone.register_forward_pre_hook(drop, with_kwargs=True)
    assert_near([ours(**flatten(documents())).logits], one_at_a_time(theirs, documents())[:1])


def test_packed_equals_transformers_one_at_a_time_and_when_recomputed(twins):
    ours, theirs = twins
    expected = everything(theirs, *one_at_a_time(theirs, documents()))
    forms = "position_ids", "seq_idx", "flash_attn_kwargs"
    for form in (*forms, "all"):
        result = ours(**flatten(documents(), **{f"return_{f}": form in (f, "all") for f in forms}))
        assert_near(everything(ours, result.logits, result.loss), expected)
    for reentrant in (True, False):
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
        result = ours.train()(**flatten(documents()))
        ours(**flatten(documents(LENGTHS[::-1])))  # a recomputed layer must see its own batch
        assert_near(everything(ours, result.logits, result.loss), expected)


def test_no_target_crosses_a_boundary(twins):
    ours, theirs = twins
    tokens = torch.tensor([[11, 12, 13, 21, 22]])
    loss = ours(tokens, position_ids=positions_of([3, 2]), labels=tokens).loss
    assert_near([loss], [one_at_a_time(theirs, tokens[0].split([3, 2]))[1]])
    assert tokens.tolist() == [[11, 12, 13, 21, 22]]


@only("mamba2", "qwen3_5_text")
def test_trainer_follows_transformers_for_ten_steps(twins, tmp_path):
    ours, theirs = twins
    rows = documents([2, 3, 20, 9, 4, 6])
    dataset = [{"input_ids": row.tolist()} for row in rows]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=10,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    collator = transformers.DataCollatorWithFlattening()
    trainer = transformers.Trainer(ours, arguments, collator, dataset, dataset)
    trainer.train()
    optimiser, expected = torch.optim.Adam(theirs.parameters(), 1e-2), []
    for _ in range(10):
        expected.append(everything(theirs, *one_at_a_time(theirs, rows))[1].item())
        optimiser.step()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses == pytest.approx(expected, rel=2e-4)
    assert losses[-1] < losses[0] / 2

    final = one_at_a_time(theirs, rows)[1].item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(final, rel=1e-3)
    trainer.save_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert one_at_a_time(saved, rows)[1].item() == pytest.approx(final, rel=1e-3)


def test_trainer_keeps_the_boundaries_of_rows_packed_beforehand(twins, tmp_path):
    ours, theirs = twins
    row = {name: x[0].tolist() for name, x in flatten(documents()).items()}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    loss = transformers.Trainer(ours, arguments).evaluate([row])["eval_loss"]
    assert loss == pytest.approx(one_at_a_time(theirs, documents())[1].item(), rel=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_with_a_cache_and_padding_is_unchanged(twins, beams):
    tokens, mask = torch.stack(documents([6, 6])), torch.tensor([[0] * 4 + [1] * 2, [1] * 6])
    options = {"max_new_tokens": 6, "num_beams": beams, "eos_token_id": None, "pad_token_id": 0}
    options |= {"attention_mask": mask, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (model.eval().generate(tokens, **options) for model in twins)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_near(ours.logits, theirs.logits)


@torch.no_grad()
def test_a_cache_continues_by_any_number_of_tokens(twins):
    ours, theirs = twins
    tokens, cache = torch.stack(documents([12, 12])), transformers.DynamicCache(config=ours.config)
    pieces = [ours(part, cache=cache).logits for part in tokens.split([2, 1, 6, 3], 1)]
    assert_near([torch.cat(pieces, 1)], [theirs(tokens, use_cache=False).logits])
    with pytest.raises(OptionError, match="cache"):
        ours(tokens, position_ids=positions_of([5, 7]), cache=cache)


@torch.no_grad()
def test_packed_rows_may_be_padded(twins):
    ours, theirs = twins
    rows = documents([3, 4, 5])
    tokens = torch.stack([torch.cat(rows[:2]), functional.pad(rows[2], (0, 2))])
    positions = torch.tensor([[9, 10, 11, 0, 1, 2, 3], [0, 1, 2, 3, 4, 1, 1]])
    logits = ours(tokens, attention_mask=tokens != 0, position_ids=positions).logits
    assert_near([logits[tokens != 0]], [one_at_a_time(theirs, rows)[0][0]])


@torch.no_grad()
def test_every_way_in_honours_the_boundaries(twins):
    ours, theirs = twins
    tokens, positions = torch.cat(documents())[None], positions_of(LENGTHS)
    embedded = ours.get_input_embeddings()(tokens)
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    found = [
        enable_packing(ours).forward(tokens, position_ids=positions).logits,
        ours(inputs_embeds=embedded, cu_seqlens=offsets_of(LENGTHS)).logits,
        ours.lm_head(ours.base_model(tokens, position_ids=positions)[0]),
    ]
    for parameter in ours.parameters():
        parameter.zero_()
    found += [model(tokens, position_ids=positions).logits for model in copies]
    assert_near(found, [one_at_a_time(theirs, documents())[0]] * 5)


@pytest.mark.parametrize("kind", [*MAMBAS, "qwen3_5_text"])
def test_a_patched_model_compiles_whole(kind):
    model = tiny_mamba(kind, num_hidden_layers=1) if kind in MAMBAS else tiny_hybrid(kind)
    ours, theirs = twins_of(model)
    result = torch.compile(ours.train(), fullgraph=True, backend="aot_eager")(
        **flatten(documents())
    )
    expected = everything(theirs, *one_at_a_time(theirs, documents()))
    assert_near(everything(ours, result.logits, result.loss), expected)


@only(*MAMBAS)
def test_boundaries_that_disagree_or_get_lost_are_refused(twins):
    ours, tokens = twins[0], torch.ones(1, 5, dtype=torch.long)
    with pytest.raises(OptionError, match="disagree"):
        ours(tokens, position_ids=positions_of([2, 3]), cu_seq_lens_q=offsets_of([3, 2]))
    with pytest.raises(UnsupportedError, match="did not reach"):
        ours.backbone.layers[0](torch.ones(1, 5, 16))


@only(*HYBRIDS)
def test_no_gradient_crosses_a_boundary_and_no_square_mask_is_built(twins):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert list(getattr(result, "shape", ())).count(sum(LENGTHS)) < 2, function
            return result

    ours = twins[0]
    ours.set_attn_implementation("eager")
    embedded = torch.randn(1, sum(LENGTHS), 16, requires_grad=True)
    with Shapes():
        logits = ours(inputs_embeds=embedded, position_ids=positions_of(LENGTHS)).logits
    (grad,) = torch.autograd.grad(logits[0, 5:55].square().sum(), embedded)
    assert grad[0].any(1).tolist() == [5 <= token < 55 for token in range(sum(LENGTHS))]


@only(*HYBRIDS)
@torch.no_grad()
def test_attention_does_not_see_padding_on_the_left(twins):
    ours, theirs = twins
    rows = documents([3, 4])
    tokens = functional.pad(torch.cat(rows), (2, 1))[None]
    positions = functional.pad(positions_of([3, 4]), (2, 1))
    logits = ours(tokens, attention_mask=tokens != 0, position_ids=positions).logits
    assert_near([logits[tokens != 0]], [one_at_a_time(theirs, rows)[0][0]])


OPTIONS = {
    "granitemoehybrid": dict(position_embedding_type="rope", mamba_n_groups=2, num_local_experts=0),
    "lfm2": dict(conv_bias=True, conv_L_cache=4),
}


@pytest.mark.parametrize("kind", OPTIONS)
def test_other_options_of_a_hybrid(kind):
    ours, theirs = twins_of(tiny_hybrid(kind, **OPTIONS[kind]))
    result = ours(**flatten(documents(), return_position_ids=False, return_seq_idx=True))
    expected = everything(theirs, *one_at_a_time(theirs, documents()))
    assert_near(everything(ours, result.logits, result.loss), expected)


@only("qwen3_5_text")
@torch.no_grad()
def test_a_static_cache_generates_as_before(twins):
    options = {"max_new_tokens": 3, "cache_implementation": "static", "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (model.eval().generate(documents([5])[0][None], **options) for model in twins)
    assert_near(ours.logits, theirs.logits)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
@torch.no_grad()
def test_a_multimodal_model_packs_text_and_images(kind):
    ours, theirs = twins_of(tiny_hybrid(kind, image_token_id=2).eval())
    text, pictured = documents([4, 7])
    pictured[1:5] = 2
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    kinds = (pictured[None] == 2).int()
    alone = theirs(text[None]), theirs(pictured[None], mm_token_type_ids=kinds, **image)
    expected = torch.cat([result.logits for result in alone], 1)

    tokens, flat = torch.cat([text, pictured])[None], positions_of([4, 7])
    planes = theirs.model.get_rope_index(pictured[None], kinds, image["image_grid_thw"])[0]
    planes = torch.cat([flat[:, :4].expand(3, 1, 4), planes], 2)
    found = [
        ours(tokens, position_ids=torch.cat([flat[None], planes]), **image).logits,
        ours(tokens, position_ids=planes, cu_seq_lens_q=offsets_of([4, 7]), **image).logits,
    ]
    assert_near(found, [expected] * 2)
    assert_near([ours(**flatten(documents())).loss], [one_at_a_time(theirs, documents())[1]])
    with pytest.raises(OptionError, match="no plane for the text"):
        ours(tokens, position_ids=planes, **image)


def test_a_hybrid_that_would_leak_is_refused_by_name():
    model = tiny_hybrid("qwen3_5_text")
    with pytest.raises(UnsupportedError, match="ForSequenceClassification"):
        enable_packing(transformers.AutoModelForSequenceClassification.from_config(model.config))
    with pytest.raises(OptionError, match="attention_mask must be"):
        twins_of(model)[0](**flatten(documents([2, 3])), attention_mask=torch.ones(1, 1, 5, 5))
    model.model.layers[1].self_attn = torch.nn.MultiheadAttention(16, 1)
    with pytest.raises(UnsupportedError, match="Qwen3_5Attention in every layer"):
        enable_packing(model)


def test_a_model_that_would_leak_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="FalconMambaForCausalLM"):
        enable_packing(tiny_mamba("falcon_mamba"))
    with pytest.raises(UnsupportedError, match="Linear"):
        enable_packing(torch.nn.Linear(1, 1))
    with pytest.raises(UnsupportedError, match="gelu"):
        enable_packing(tiny_mamba("mamba", hidden_act="gelu"))
    altered = tiny_mamba("mamba")
    altered.backbone.layers[1].mixer = torch.nn.GRU(16, 16)
    with pytest.raises(UnsupportedError, match="MambaMixer in every layer"):
        enable_packing(altered)
