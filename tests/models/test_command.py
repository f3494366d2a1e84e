"""The treadle command: its inputs as people save them, its outputs, and its faults."""

import contextlib
import json
import os
import pty
import resource
import select
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from model_oracles import tiny_decoder, tiny_encoder
from model_support import BUILD, COMMAND, edit_json, peak_bytes, records, run

LINES = ["first line", 'naïve "café" \\ 😀', "[a,b]", "last"]
CLEAN = "".join(line + "\n" for line in LINES)


@pytest.fixture
def decoder():
    return tiny_decoder("mistral")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n \n\n").encode(),
        CLEAN[:-1].encode(),
        ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode("utf-16-le"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        # The pair of surrogates lies across the reader's blocks.
        ("\ufeff" + "\n" * (32766 - CLEAN.index("😀")) + CLEAN).encode("utf-16-le"),
        "".join(json.dumps({"text": line}) + "\r\n" for line in LINES).encode("utf-8-sig"),
    ],
    ids=range(10),
)
def test_every_way_of_saving_gives_the_clean_result(content, bert, tmp_path):
    path = tmp_path / "-odd name {é}.txt"
    path.write_bytes(content)
    expected = run("embed", bert, *LINES).stdout
    assert expected.count("\n") == len(LINES)
    assert run("embed", bert, "--input", path).stdout == expected


@pytest.mark.parametrize("encoding", ["utf-32", "utf-16-le"])
def test_an_encoding_that_is_not_read_is_named(encoding, bert):
    result = run("embed", bert, "--input", "-", stdin=CLEAN.encode(encoding), status=1)
    assert encoding[:6].upper() in result.stderr


def test_generate_keeps_order_and_a_bad_line_costs_no_other(decoder, tmp_path):
    prompts = [f"prompt {index} " * (index % 7 + 1) for index in range(12)]
    good = [json.dumps({"prompt": p, "max_tokens": 12 - i}).encode() for i, p in enumerate(prompts)]
    good[5] = json.dumps(
        {"messages": [{"role": "user", "content": prompts[5]}], "max_tokens": 7}
    ).encode()
    bad = [
        b'{"prompt": ',
        b'{"prompt": "caf\xe9"}',
        b'{"other": 1}',
        b'{"prompt": "x", "temperature": -1}',
        json.dumps({"prompt": "x" * 600}).encode(),
        b"[" * 100000,
        b"x" * (17 << 20),
    ]
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b"\n".join(good[:3] + bad + good[3:]))
    result = run("generate", decoder, "--input", path, "--json", status=1)
    lines = records(result)
    assert [line["line"] for line in lines if "error" in line] == list(range(4, 11))
    assert all(f"line {number}: " in result.stderr for number in range(4, 11))
    assert lines[3]["error"].startswith("the record is not valid JSON")
    assert "618 tokens" in lines[7]["error"] and "512" in lines[7]["error"]
    alone = [
        records(run("generate", decoder, prompt, "--max-tokens", str(12 - index), "--json"))[0]
        for index, prompt in enumerate(prompts)
    ]
    assert [line for line in lines if "error" not in line] == alone


def test_streamed_text_is_the_json_text_and_a_stop_string_cuts_it(decoder):
    arguments = ["generate", decoder, "hello", "-n", "200", "--temperature", "1", "--seed", "3"]
    arguments.append("--ignore-end-tokens")
    [whole] = records(run(*arguments, "--json"))
    streamed = run(*arguments)
    assert streamed.stdout == whole["text"] + "\n"
    assert "tokens/s" in streamed.stderr
    assert whole["finish_reason"] == "length"

    text = whole["text"]
    stop = next(text[i : i + 3] for i in range(10, len(text)) if text[i : i + 3].isprintable())
    [cut] = records(run(*arguments, "--json", "--stop", "[never,seen]", f"--stop={stop}"))
    assert (cut["text"], cut["finish_reason"]) == (text[: text.index(stop)], "stop")
    [held] = records(run(*arguments, "--json", f"--stop={text[-1]}never"))
    assert held == whole


def test_chat_remembers_the_conversation(decoder):
    def answer(messages):
        result = run("generate", decoder, "-i", "-", "-n", "8", stdin=json.dumps(messages).encode())
        return result.stdout[:-1]

    messages = [{"role": "user", "content": "one"}]
    first = answer(messages)
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "two"}]
    result = run("chat", decoder, "-n", "8", stdin=b"one\ntwo\n/clear\none\n/exit\nthree\n")
    assert result.stdout == f"{first}\n{answer(messages)}\n{first}\n"


def test_npy_output_has_a_row_for_each_line(bert, tmp_path):
    path = tmp_path / "out.npy"
    result = run("embed", bert, "-i", "-", "-o", path, stdin=b"one\n\xff\n\ntwo\n", status=1)
    assert result.stdout == "" and "line 2: " in result.stderr
    rows = np.load(path)
    expected = [line["embedding"] for line in records(run("embed", bert, "one", "two"))]
    np.testing.assert_array_equal(rows[[0, 2]], np.float32(expected))
    assert rows.shape == (3, 128) and np.isnan(rows[1]).all()
    run("embed", bert, "-i", "-", "-o", path)
    assert np.load(path).shape == (0, 128)


def test_a_text_that_the_model_refuses_costs_no_other(bert, editable):
    folder = editable(bert)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["~"] = 400
    del tokenizer["added_tokens"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    lines = records(run("embed", folder, "a", "b", "~", "c", "d", status=1))
    assert ["embedding" in line for line in lines] == [True, True, False, True, True]
    assert "400" in lines[2]["error"]


def test_a_full_disk_leaves_the_old_output(bert, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    path = tmp_path / "out.npy"
    path.write_text("old")
    result = run("embed", bert, *LINES, "-o", path, status=1, preexec_fn=limit)
    assert "cannot write" in result.stderr
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["out.npy"]


def start(*arguments, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([COMMAND, *arguments, "--device", "cpu"], **(pipes | options))


def test_a_pipe_gets_each_answer_before_the_next_line_and_ctrl_c_ends_it(decoder):
    with start("generate", decoder, "-i", "-", "-n", "2", "--json") as process:
        process.stdin.write(b"one\n")
        process.stdin.flush()
        assert len(json.loads(process.stdout.readline())["tokens"]) == 2
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == -signal.SIGINT


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_leaves_no_output_file(number, bert, tmp_path):
    def heed_hang_up():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with start("embed", bert, "-i", "-", "-o", tmp_path / "o", preexec_fn=heed_hang_up) as process:
        while not os.listdir(tmp_path) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait(10) == -number
    assert not os.listdir(tmp_path)


def test_nohup_is_respected(bert):
    def ignore_hang_up():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    with start("embed", bert, "-i", "-", preexec_fn=ignore_hang_up) as process:
        os.write(process.stdin.fileno(), b"one\n")
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        assert b"embedding" in process.communicate(b"two\n")[0] and process.returncode == 0


def test_sigterm_does_not_wait_for_a_stalled_reader(bert):
    reader, writer = os.pipe()
    with start("embed", bert, *["text"] * 200, stdout=writer, stderr=writer) as process:
        while select.select([], [writer], [], 0)[1]:
            assert process.poll() is None
            time.sleep(0.01)
        process.terminate()
        assert process.wait(10) == -signal.SIGTERM
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize(("name", "redirection"), [("/dev/stdout", ">>"), ("/dev/fd/3", "3>>")])
def test_output_that_the_shell_opened_is_appended_to(name, redirection, bert, tmp_path):
    (tmp_path / "log").write_text("old\n")
    script = f'"$0" embed "$1" text --device cpu -o {name} {redirection} log'
    subprocess.run(["sh", "-c", script, COMMAND, bert], cwd=tmp_path, check=True)
    assert (tmp_path / "log").read_text() == "old\n" + run("embed", bert, "text").stdout


@pytest.mark.parametrize("words", ["-i t -o t", "-i t -o link", "-i - -o t < t", "-i t >> t"])
def test_output_cannot_be_the_input(words, bert, tmp_path):
    (tmp_path / "t").write_text("text\n")
    (tmp_path / "link").symlink_to("t")
    script = ["sh", "-c", f'"$0" embed "$1" --device cpu {words}', COMMAND, bert]
    result = subprocess.run(script, cwd=tmp_path, capture_output=True, check=False)
    assert result.returncode == 1 and b"the same file as the input" in result.stderr
    assert (tmp_path / "t").read_text() == "text\n"


def test_output_through_a_link_keeps_the_link_and_the_mode(bert, tmp_path):
    (tmp_path / "out").touch(0o600)
    (tmp_path / "link").symlink_to("out")
    run("embed", bert, "text", "-o", tmp_path / "link")
    assert (tmp_path / "out").read_text() == run("embed", bert, "text").stdout
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o600 and len(os.listdir(tmp_path)) == 2


def test_output_through_a_link_to_a_new_file_keeps_the_link(bert, tmp_path):
    (tmp_path / "link").symlink_to("out")
    run("embed", bert, "text", "-o", tmp_path / "link")
    assert (tmp_path / "out").read_text() == run("embed", bert, "text").stdout
    (tmp_path / "loop").symlink_to("loop")
    assert "cannot write" in run("embed", bert, "text", "-o", tmp_path / "loop", status=1).stderr


def test_array_does_not_replace_a_file_that_the_shell_appends_to(bert, tmp_path):
    (tmp_path / "log").write_text("old\n")
    (tmp_path / "out.npy").symlink_to("/dev/stdout")
    script = ["sh", "-c", '"$0" embed "$1" text --device cpu -o out.npy >> log', COMMAND, bert]
    result = subprocess.run(script, cwd=tmp_path, capture_output=True, check=False)
    assert b"open for appending" in result.stderr and (tmp_path / "log").read_text() == "old\n"


def at_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    shown = b""
    with start(*arguments, stdout=theirs, stderr=theirs), contextlib.suppress(OSError):
        os.close(theirs)
        while piece := os.read(ours, 1 << 16):
            shown += piece
    os.close(ours)
    return shown.decode()


def test_no_text_can_command_a_terminal(decoder, editable):
    vocabulary = json.loads((decoder / "tokenizer.json").read_text())["model"]["vocab"]
    escape = ["-n", "2", f"--logit-bias={vocabulary[chr(0x100 + 0x1B)]}=1000"]
    assert run("generate", decoder, "a", *escape).stdout == "\x1b\x1b\n"
    folder = editable(decoder)
    edit_json(folder / "config.json", model_type="\x1b]0;a\x07\x9b")
    for arguments, expected in [
        (["generate", decoder, "a", *escape], "\\u001b\\u001b"),
        (["info", folder], "\\u001b]0;a\\u0007\\u009b"),
        (["embed", folder, "-i", "\x1b[2J\udc9b"], "\\u001b[2J\\x9b"),
        (["info", "--dtype=\x1b[2J"], "\\u001b[2J"),
    ]:
        shown = at_a_terminal(*arguments)
        assert expected in shown and not set(shown) & set("\x1b\x07\x9b")


def test_a_closed_pipe_is_a_failure_with_a_message(decoder):
    with start("generate", decoder, "-i", "-", "-n", "2") as process:
        process.stdout.close()
        process.stdin.write(b"one\n")
        process.stdin.close()
        assert process.wait(10) == 1
        assert b"closed" in process.stderr.read()


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kB on Linux")
@pytest.mark.parametrize("command", ["generate", "embed"])
def test_memory_does_not_grow_with_the_input(command, decoder, bert, tmp_path):
    def peak_megabytes(lines):
        path = tmp_path / "lines.txt"
        path.write_text("".join(f"{chr(33 + index % 90)}\n" for index in range(lines)))
        model = [decoder, "--raw", "-n", "1"] if command == "generate" else [bert]
        return peak_bytes(command, *model, "-i", path) / 1e6

    assert peak_megabytes(100_000) < peak_megabytes(10_000) + 3


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate"],
        ["generate", "model"],
        ["generate", "model", "prompt", "--input", "file"],
        ["generate", "model", "prompt", "--temperature", "nan"],
        ["generate", "model", "prompt", "--max-tokens", "-1"],
        ["generate", "model", "prompt", "--dtype", "int4"],
        ["generate", "model", "prompt", "--stop", ""],
        ["generate", "model", "prompt", "--no-such-flag"],
        ["generate", "model", "prompt", "--logit-bias", "5"],
        ["generate", "model", "prompt", "--repetition-penalty", "0"],
        ["generate", "model", "prompt", "--top-logprobs", "2"],
        ["embed", "model", "text", "--prompt", "a", "--prompt-name", "b"],
        ["embed", "model"],
        ["rerank", "model", "text"],
        ["nonsense"],
    ],
    ids=" ".join,
)
def test_wrong_usage_is_status_2(arguments):
    result = run(*arguments, status=2)
    assert result.stdout == "" and result.stderr


def test_the_wrong_kind_of_model_names_the_right_command(decoder, bert):
    assert "treadle embed" in run("generate", bert, "text", status=1).stderr
    assert "treadle generate" in run("embed", decoder, "text", status=1).stderr
    assert "treadle rerank" in run("embed", tiny_encoder("bert", True), "text", status=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the fake driver is built on Linux")
@pytest.mark.parametrize("surface", ["command", "module"])
def test_auto_says_why_it_passes_over_a_gpu(surface, bert):
    program = "import sys, treadle; print(treadle.Model(sys.argv[1]).embed('a').shape)"
    arguments = [COMMAND, "embed"] if surface == "command" else [sys.executable, "-c", program]
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(BUILD / "tests/fake_cuda"),
        "TREADLE_NVRTC": "/missing",
    }
    result = subprocess.run(
        [*arguments, bert, "a"], env=environment, capture_output=True, text=True, check=True
    )
    assert result.stdout
    assert "the CPU, because cuda:0 cannot be used" in result.stderr
    assert "pip install" in result.stderr


def test_info_needs_no_weights(decoder, editable):
    folder = editable(decoder)
    stored = (folder / "model.safetensors").stat().st_size
    (folder / "model.safetensors").unlink()
    [info] = records(run("info", folder, "--json"))
    assert 0 < stored - info["weight_bytes"] < 4096
    assert info["cache_bytes_per_token"] == 3 * 2 * 2 * 64 * 4
    edit_json(folder / "config.json", num_hidden_layers=1000, intermediate_size=4_000_000)
    assert "too little" in run("info", folder).stdout
    assert "GB free" in run("generate", folder, "text", status=1).stderr


def test_bench_measures_a_config(decoder):
    arguments = ["bench", decoder / "config.json", "--context", "40", "--decode", "8"]
    [report] = records(run(*arguments, "--batch", "1,3", "--prefill", "100", "--json"))
    alone, batched, prefill = report["results"]
    assert alone["streaming_read_bytes_per_second"] > 0
    assert batched["tokens_per_second"] == pytest.approx(3 / batched["seconds"])
    assert prefill["tokens_per_second"] == pytest.approx(100 / prefill["seconds"])
    refused = run(*arguments, "--batch", "3", "--max-batch", "2", status=1)
    assert "cannot run together" in refused.stderr
    # The tokens would fit, but not in whole pages.
    tight = ["--batch=16", "--context=16", "--decode=4", "--cache-tokens=400"]
    assert "cannot run together" in run(*arguments[:2], *tight, status=1).stderr


def test_selftest_runs_the_cases_that_are_named():
    first = run("selftest", "--list", "--size", "small").stdout.split()[0]
    assert "1 passed, 0 failed" in run("selftest", first).stdout
