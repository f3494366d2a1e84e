"""Published checkpoints of the newer families. They are large, so only a release runs this:

python -m pytest tests/models/published_families.py
"""

import json

import numpy as np
import pytest
import treadle
from family_oracles import eager_logits
from model_oracles import reference_embeddings
from published_configs import CONFIGS
from published_layouts import data_bytes, file_header, layout_of
from published_oracles import with_few_layers
from test_published import DECODERS
from test_real_models import GREEDY, TEXTS, cosines

GRANITES = ["ibm-granite/granite-3.1-1b-a400m-instruct", "ibm-granite/granite-3.3-2b-instruct"]


@pytest.mark.parametrize("name", [*GRANITES, "openai-community/gpt2"])
def test_decoder_equals_transformers(name):
    model = treadle.Model(name, device="cpu", cache_tokens=1024)
    prompt = model.tokenizer.encode("The capital of France is Paris, and the capital of Italy is")
    done = model.generate(prompt, max_tokens=16, **GREEDY)
    assert "Rome" in done.text
    [expected] = eager_logits(name, [prompt + done.tokens])
    assert done.tokens == expected[-17:-1].argmax(-1).tolist()
    errors = np.abs(model.logits(prompt + done.tokens) - expected).max(-1)
    share = (errors / np.ptp(expected, axis=-1)).max()
    print(f"{name}: largest error over its row's range {share:.1e}")
    assert share <= 1e-3


@pytest.mark.filterwarnings("ignore:.*were cut to")
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "distilbert/distilbert-base-uncased",
        "answerdotai/ModernBERT-base",
    ],
)
def test_embeddings_equal_sentence_transformers(name):
    actual = treadle.Model(name, device="cpu").embed(TEXTS[:-1])
    expected = reference_embeddings(name, TEXTS[:-1])
    least = cosines(actual.astype(float), expected.astype(float)).min()
    print(f"{name}: least cosine {least:.10f}")
    assert least >= 0.9999


@pytest.mark.parametrize("model", DECODERS)
def test_first_layers_run_at_their_published_sizes(model, tmp_path):
    """The weights are a hole in the file, so they are zeros."""
    config = with_few_layers(CONFIGS[model])
    if "n_routed_experts" in config:
        config["n_routed_experts"] = 16  # All 256 take 11 GB a layer.
    (tmp_path / "config.json").write_text(json.dumps(config))
    layout = layout_of(model, config)
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.truncate(file.write(file_header(layout)) + data_bytes(layout))
    loaded = treadle.Model(tmp_path, device="cpu", cache_tokens=256)
    predicted = treadle.Model.inspect(tmp_path, device="cpu").weight_bytes
    assert loaded.info.weight_bytes == pytest.approx(predicted, 0.05)
    assert not loaded.logits([1, 2, 3]).any()
