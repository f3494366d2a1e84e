"""OWNER/REPO:TYPE, against a hub on loopback."""

import json
from urllib.parse import unquote

import pytest
from fake_hub import COMMIT, MODEL, Response, Server
from gguf_bytes import LLAMA_KEYS, LLAMA_TENSORS, build
from model_support import records, run

# Its header is longer than the first piece that is asked for.
GOOD = build(LLAMA_KEYS | {"general.description": "x" * 3_000_000}, LLAMA_TENSORS)


def part(index, names):
    keys = (LLAMA_KEYS if index == 0 else {}) | {"split.no": index, "split.count": 2}
    return build(keys, {name: LLAMA_TENSORS[name] for name in names})


FILES = {
    "README.md": b"",
    "mmproj-tiny-F16.gguf": b"",
    "mtp-tiny-F16.gguf": b"",
    "tiny-BF16.gguf": b"",
    "tiny-f16.gguf": GOOD,
    "tiny-Q4_K.gguf": b"",
    "tiny.Q4_K_M.gguf": GOOD + bytes(32),
    "Q8_0/tiny-Q8_0-00001-of-00002.gguf": part(0, list(LLAMA_TENSORS)[5:]),
    "Q8_0/tiny-Q8_0-00002-of-00002.gguf": part(1, list(LLAMA_TENSORS)[:5]),
    "tiny-Q5_0.gguf": build(LLAMA_KEYS | {"general.architecture": "mamba"}, LLAMA_TENSORS),
    "a-Q6_K.gguf": GOOD,
    "b-Q6_K.gguf": b"",
}


class Hub(Server):
    def __init__(self, home):
        super().__init__()
        self.commits[COMMIT] = FILES
        self.home = home

    def respond(self, request):
        revision = request.path.removeprefix(f"/api/models/{MODEL}/revision/")
        if (commit := self.refs.get(unquote(revision), revision)) in self.commits:
            listing = {"sha": commit, "siblings": [{"rfilename": name} for name in FILES]}
            return Response(200, {}, json.dumps(listing).encode())
        return super().respond(request)

    def run(self, *arguments, status=0, **more):
        environment = {"HF_HOME": str(self.home), "HF_ENDPOINT": self.url} | more
        return run(*arguments, status=status, env=environment)

    def generate(self, suffix, **options):
        return self.run("generate", MODEL + suffix, "a", "--max-tokens", "1", **options).stderr

    def cached(self):
        snapshot = self.home / "hub/models--acme--tiny/snapshots" / COMMIT
        return sorted(str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf"))


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path)
    yield hub
    hub.close()


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        (":Q4_K_M", ["tiny.Q4_K_M.gguf"]),
        (":F16", ["tiny-f16.gguf"]),
        (":q8_0", [name for name in FILES if name.startswith("Q8_0/")]),
        (":a-Q6_K.gguf", ["a-Q6_K.gguf"]),
        (":Q4_K_M@v1", ["tiny.Q4_K_M.gguf"]),
        ("@v1:Q4_K_M", ["tiny.Q4_K_M.gguf"]),
    ],
)
def test_only_the_chosen_file_is_downloaded(hub, suffix, files):
    if "@" in suffix:
        hub.refs = {"v1": COMMIT}
    hub.generate(suffix)
    assert hub.cached() == files
    hub.requests.clear()
    hub.generate(suffix, HF_HUB_OFFLINE="1")
    assert not hub.requests
    hub.generate(suffix)
    assert len(hub.requests) == 2  # The list, for the command's inspection and for its load.


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_info_and_refusals_download_no_file(hub, takes_ranges):
    if not takes_ranges:
        hub.fault = lambda request, response: (
            Response(200, {}, FILES["tiny.Q4_K_M.gguf"]) if response.status == 206 else None
        )
    (info,) = records(hub.run("info", f"{MODEL}:Q4_K_M", "--json"))
    assert info["quantization"] == "q4_0+q8_0"
    assert '"mamba" is not supported' in hub.generate(":Q5_0", status=1)
    assert hub.cached() == []


def test_mistakes_list_the_files(hub):
    assert "it has Q8_0/tiny-Q8_0-00001-of-00002.gguf, a-Q6_K" in hub.generate(":Q3_K", status=1)
    assert "after the colon: a-Q6_K.gguf, b-Q6_K.gguf" in hub.generate(":Q6_K", status=1)
    assert "has GGUF files; add a colon" in hub.generate("", status=1)
    assert "neither a folder nor a hub name" in hub.generate(":", status=1)


def test_the_cache_stands_in_for_the_hub(hub):
    hub.generate(":F16")
    hub.fault = lambda *_: Response(503)
    hub.generate(":F16")
    assert "the hub does not answer" in hub.generate(":Q4_K_M", status=1)
    assert "HF_HUB_OFFLINE is set" in hub.generate(":Q4_K_M", status=1, HF_HUB_OFFLINE="1")
