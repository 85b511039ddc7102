import json
import shutil
import tempfile

import pytest

from tests.support.batch_jobs import comparable, read_results, write_rows
from tests.support.vision_zoo import asking, picture, seeing


@pytest.fixture(scope="module")
def local_ray():
    """An instance that talks to nothing but the loopback address."""
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback, on Linux too
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or workers starve beside the other tests
    import ray
    from ray._private import node, ray_constants

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was configured"
    # Even with reporting and the dashboard off, the API server asks clouds' metadata services.
    monkeypatch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
    folder = tempfile.mkdtemp(prefix="ray")  # pytest's paths are too long for its sockets
    try:
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        yield ray
    finally:
        ray.shutdown()
        monkeypatch.undo()
        shutil.rmtree(folder, ignore_errors=True)


def test_the_stage_gives_the_commands_results(local_ray, batch, model, tmp_path):
    from unpad.jobs.ray import process

    rows = [dict(id=n, prompt=f"row {n}", num_beams=2 if n % 3 else None) for n in range(40)]
    rows[5]["prompt"] = "x" * 600
    data, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    batch(data, out, "--system", "Be brief", "--temperature", 0.9, "--seed", 1)
    options = dict(max_new_tokens=4, temperature=0.9, seed=1)
    dataset = local_ray.data.from_items(rows, override_num_blocks=4)
    stage = process(dataset, model, system="Be brief", options=options, workers=2, batch_size=10)
    found, expected = sorted(stage.take_all(), key=lambda row: row["id"]), read_results(out)
    assert expected.pop(5)["error"].endswith(found.pop(5)["error"])
    assert [comparable(json.loads(row["result"])) for row in found] == expected
    assert [(row["text"], row["error"]) for row in found] == [(r["text"], None) for r in expected]


def test_the_stage_labels_as_classify_does(local_ray, llm, model):
    from unpad.jobs.ray import process

    labels, bodies = ["a", "b", "ż"], ["one", "x" * 600, "three", "four!"]
    rows = [dict(number=n, body=body, label="theirs") for n, body in enumerate(bodies)]
    stage = process(local_ray.data.from_items(rows), model, template="{body}:", labels=labels)
    found = sorted(stage.take_all(), key=lambda row: row["number"])
    failed = found.pop(1)
    assert "context" in failed["error"] and failed["unpad_label"] is None
    for row in found:
        expected = llm.classify(f"{row['body']}:", labels)
        assert (row["unpad_label"], row["confidence"]) == (expected.label, expected.confidence)
        assert (row["label"], row["error"]) == ("theirs", None)


def test_the_stage_takes_pictures_from_paths_and_bytes(local_ray, tmp_path):
    from unpad.jobs.ray import process

    wide, tall = picture(90, 30), picture(20, 70)
    wide.save(tmp_path / "wide.png")
    tall.save(tmp_path / "tall.png")
    data = (tmp_path / "tall.png").read_bytes()
    rows = [dict(file=str(tmp_path / name), data=data) for name in ("wide.png", "z.png")]
    stage = process(
        local_ray.data.from_items(rows),
        seeing().folder,
        template="What?",
        images=["file", "data"],
        options=dict(max_new_tokens=4),
    )
    found, missing = sorted(stage.take_all(), key=lambda row: row["file"])
    ids = seeing().answer(asking(wide, tall, "What?"), 4)[0]
    assert found["text"] == seeing().tokenizer.decode(ids, skip_special_tokens=True)
    assert "z.png' cannot be read" in missing["error"]
