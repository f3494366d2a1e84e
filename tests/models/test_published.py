"""The loaders on the configs and tensor layouts that models are published with."""

import math

import numpy as np
import pytest
import treadle
from published_configs import CONFIGS, PIPELINES, RERANKER_TEMPLATE
from published_layouts import RELEASES, data_bytes, file_header, layout_of, unread_tensors
from published_oracles import (
    float32_embeddings,
    float32_scores,
    small_config,
    small_release,
    strict_logits,
    write_files,
)
from test_families import IDS, TEXTS, assert_logits_equal, load

RERANKER = "Qwen3-Reranker-0.6B"
EMBEDDERS = ["Qwen3-Embedding-0.6B", "embeddinggemma-300m", "nomic-embed-text-v1.5"]
DECODERS = [model for model in CONFIGS if model not in (*EMBEDDERS, RERANKER)]


def read_part(model, config):
    layout = layout_of(model, config)
    return {name: layout[name] for name in layout.keys() - unread_tensors(config, layout)}


def small(model, files):
    config = small_config(CONFIGS[model])
    layout = layout_of(model, config)
    unread = unread_tensors(config, layout)
    if tower := RELEASES[model].tower:
        layout[tower.name] = "BF16", (32,)
        unread.add(tower.name)
    return small_release(config, layout, sorted(unread), files)


@pytest.mark.parametrize("model", CONFIGS)
def test_layout_adds_up_to_the_published_files(model):
    layout, release = layout_of(model, CONFIGS[model]), RELEASES[model]
    if release.file_bytes:
        assert len(file_header(layout)) + data_bytes(layout) == release.file_bytes
    else:
        _, tower_tensors, tower_bytes = release.tower or ("", 0, 0)
        assert len(layout) + tower_tensors == release.tensors
        assert data_bytes(layout) + tower_bytes == release.data_bytes


@pytest.mark.parametrize("model", CONFIGS)
def test_published_config_calls_for_the_published_weights(model, tmp_path):
    config = CONFIGS[model]
    write_files(tmp_path, PIPELINES.get(model, {}) | {"config.json": config})
    info = treadle.Model.inspect(tmp_path, device="cpu")
    read = read_part(model, config)
    parameters = sum(
        math.prod(shape) * (2 if name.endswith("_blocks") else 1)
        for name, (_, shape) in read.items()
        if not name.endswith(("_scales", "_scale_inv"))
    )
    assert info.parameters == parameters
    # An FP8 block's scale is held once for each of its rows.
    slack = 0.04 if info.quantization == "fp8_block" else 0.001
    assert info.weight_bytes == pytest.approx(data_bytes(read), slack)
    kind = "generator" if model in DECODERS else "embedder" if model in EMBEDDERS else "reranker"
    assert info.kind == kind


@pytest.mark.parametrize("model", DECODERS)
def test_decoder_in_its_published_layout_equals_transformers(model):
    folder, ids = small(model, {}), IDS[:70]
    assert_logits_equal(
        load(folder / "published").logits(ids), strict_logits(folder / "plain", ids)
    )


@pytest.mark.parametrize("model", EMBEDDERS)
def test_embedder_in_its_published_layout_equals_sentence_transformers(model):
    files = dict(PIPELINES.get(model, {}))
    if first := files.get("2_Dense/config.json"):
        files["2_Dense/config.json"] = first | dict(in_features=384)
    folder = small(model, files)
    actual = load(folder / "published").embed(TEXTS, prompt_name="query")
    expected = float32_embeddings(folder / "plain", TEXTS, "query")
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_reranker_in_its_published_layout_equals_sentence_transformers():
    answers = {"1_LogitScore/config.json": dict(true_token_id=96, false_token_id=21)}
    folder = small(
        RERANKER, PIPELINES[RERANKER] | answers | {"chat_template.jinja": RERANKER_TEMPLATE}
    )
    actual = load(folder / "published").rerank("what is it?", TEXTS)
    expected = float32_scores(folder / "plain", "what is it?", TEXTS)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
