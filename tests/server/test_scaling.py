"""The load generator, and the stages for Ray without a cluster. ray_cluster.py has one."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize("flags", [[], ["--schema"]])
def test_the_load_generator_counts_what_the_server_does(server, flags):
    before = server.metric("generated_tokens")
    sizes = ["--streams", "3", "--requests", "7", "--prompt", "9", "--output", "20"]
    command = [sys.executable, "-m", "bench.load", server.url, *sizes, *flags]
    result = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert result["tokens"] == server.metric("generated_tokens") - before == 7 * 20
    assert 0 < result["first_token_ms"]["median"] <= result["first_token_ms"]["p99"]


def test_the_stages_add_columns(llama, embedder):
    stages = pytest.importorskip("treadle.ray")
    cpu = {"device": "cpu"}
    prompts = np.array(["a", "b" * 600, np.array([{"role": "user", "content": "a"}]), None], object)
    rows = stages.Generate(llama, model_options=cpu, regex="x{3}")({"prompt": prompts})
    assert rows["answer"] == ["xxx", "", "xxx", ""] and rows["prompt"] is prompts
    assert rows["finish_reason"] == ["stop", "error"] * 2 and "context" in rows["error"][1]
    with pytest.raises(ValueError, match="temperature"):
        stages.Generate(llama, model_options=cpu, temperature=-1)
    with pytest.raises(ValueError, match="n must be 1"):
        stages.Generate(llama, model_options=cpu, n=2)
    stuck = stages.Generate(llama, model_options=cpu, regex="a", logit_bias={64: -1e30})
    assert "ban all" in stuck({"prompt": ["a"]})["error"][0]
    rows = stages.Embed(embedder, model_options=cpu)({"text": np.array(["a", "b"])})
    expected = stages.Model(embedder, **cpu).embed(["a", "b"])
    np.testing.assert_array_equal(rows["embedding"], expected)
