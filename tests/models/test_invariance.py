"""batch_invariant in the engine, with no tolerance. Those with a device run on CUDA too."""

import json
import os
import subprocess
import sys

import pytest
from family_oracles import tiny_embedder, tiny_family
from invariance_traffic import embedder_traffic, generator_traffic
from model_support import records, run

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 640,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 1024,
    "dtype": "bfloat16",
}
FAMILIES = ["gemma4-edge", "gpt_oss", "qwen3_next", "deepseek_v3", "phi3", "gpt2"]


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG))
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"quantize": "int4", "cache_dtype": "fp8"}, {"quantize": "fp8", "dtype": "bf16"}],
    ids=str,
)
def test_a_request_has_the_same_bits_in_any_traffic(config, device, options):
    tally = generator_traffic(config, device, len(options), batch_invariant=True, **options)
    assert not tally.different
    assert tally.preemptions > 0 and tally.cached_tokens > 0


@pytest.mark.parametrize("name", FAMILIES)
def test_so_has_one_of_any_family(name, device):
    assert not generator_traffic(tiny_family(name), device, batch_invariant=True).different


@pytest.mark.parametrize("name", ["modernbert", "nomic_bert", "mpnet", "qwen3"])
def test_so_has_an_embedding(name, device):
    assert not embedder_traffic(tiny_embedder(name, False), device, batch_invariant=True).different


def test_so_has_a_reranker_s_score(device):
    folder = tiny_embedder("distilbert", True)
    assert not embedder_traffic(folder, device, batch_invariant=True).different


def test_without_the_option_the_same_traffic_changes_bits(config, device):
    tally = generator_traffic(config, device)
    assert len(tally.different) > tally.compared / 2


def test_without_it_so_do_embeddings():
    assert embedder_traffic(tiny_embedder("modernbert", False), "cpu").different


def test_the_number_of_threads_changes_no_bit():
    config = CONFIG | {"intermediate_size": 4608, "num_hidden_layers": 1}
    program = f"""
import hashlib, treadle
for quantize in (None, "int8"):
    options = dict(quantize=quantize, batch_invariant=True)
    model = treadle.Model.with_random_weights({config}, "cpu", **options)
    print(hashlib.sha256(model.logits(range(300))).hexdigest())
    print(model.generate(range(300), max_tokens=8, temperature=0, logprobs=True).logprobs)
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"TREADLE_THREADS": threads}
        )
        for threads in ("1", "3", "8")
    }
    assert len(outputs) == 1


def test_the_command_takes_the_flag(llama):
    def logprobs(*prompts):
        lines = "".join(json.dumps({"prompt": text, "logprobs": True}) + "\n" for text in prompts)
        flags = ["--batch-invariant", "--temperature=0", "-n8", "--json", "--input-format=jsonl"]
        return records(run("generate", llama, "-i-", *flags, stdin=lines.encode()))[0]["logprobs"]

    assert logprobs("The loom") == logprobs("The loom", *["and other words " * 5] * 4)
