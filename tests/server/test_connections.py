"""Who is let in, the limits, clients that leave or stall, and the end of the process."""

import json
import signal
import socket
import time

import pytest
from model_support import run
from server_support import CHAT, raw_request, read_to_end, serving, wait_until

ENDLESS = dict(prompt="a", max_tokens=30_000, ignore_eos=True)
LAST = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"


def test_other_sites_are_refused(server):
    own = f"localhost:{server.port}"
    for headers, status in [
        (dict(Host=own, Origin=f"http://{own}"), 200),
        (dict(Host=f"[::1]:{server.port}"), 200),
        (dict(Host="other.example"), 403),
        (dict(Host="localhost.other.example"), 403),
        (dict(Origin="http://other.example"), 403),
        (dict(Host=own, Origin="http://localhost:1"), 403),
        (dict(Origin="null"), 403),
    ]:
        response = server.call("/v1/models", **headers)
        assert response.status == status, headers
        assert response.getheader("Access-Control-Allow-Origin") is None


def test_a_key_and_allowed_sites(llama):
    site = "https://app.example"
    flags = ["--allow-origin", site, "--allow-host", "llm.example"]
    with serving(llama, *flags, TREADLE_API_KEY="secret") as server:
        for key in ["", "Bearer secre", "Bearer secreT", "Bearer secrets", "secret"]:
            assert server.call("/v1/completions", {"prompt": "a"}, Authorization=key).status == 401
        statuses = [server.call(path).status for path in ["/metrics", "/v1/models", "/health", "/"]]
        assert statuses == [401, 401, 200, 200]
        asked = {"Origin": site, "Access-Control-Request-Headers": "authorization"}
        preflight = server.call("/v1/completions", method="OPTIONS", **asked)
        assert preflight.getheader("Access-Control-Allow-Headers") == "authorization"
        headers = dict(Host="LLM.example:80", Origin=site, Authorization="Bearer secret")
        response = server.call("/v1/completions", {"prompt": "private words"}, **headers)
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, site)
        server.process.terminate()
        assert server.notes + server.process.stderr.read() == ""


def test_a_site_that_could_never_match_is_refused(llama):
    for flag, site in [
        ("--allow-host", "llm.example:8000"),
        ("--allow-origin", "app.example"),
        ("--allow-origin", "https://app.example/"),
    ]:
        assert site in run("serve", llama, "--port", "0", flag, site, status=1).stderr


def test_an_open_address_without_a_key_is_warned_of(tmp_path):
    # The model is missing, so the command ends before it listens.
    arguments = ["serve", str(tmp_path), "--port", "0"]
    assert "Warning" in run(*arguments, "--host", "0.0.0.0", status=1).stderr
    assert "Warning" not in run(*arguments, "--host", "0.0.0.0", "--api-key", "k", status=1).stderr
    assert "Warning" not in run(*arguments, status=1).stderr


def test_a_port_in_use_is_named(server, llama):
    result = run("serve", llama, "--port", str(server.port), status=1)
    assert f"cannot listen on port {server.port}" in result.stderr


POST = b"POST /v1/completions HTTP/1.1\r\n"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (POST + b"Content-Length: 999999999\r\n\r\n", 413),
        (POST + b"Transfer-Encoding: chunked\r\n\r\nfffffff\r\nabc", 413),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n1;" + b"a" * 200_000, 413),
        (POST + b"Long: " + b"a" * 40_000, 413),
        (POST + b"Many: a\r\n" * 10_000 + b"\r\n", 413),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (POST + b"Transfer-Encoding: gzip\r\n\r\n", 400),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"GET /../config.json HTTP/1.1\r\n\r\n", 404),
        (b"GET /v1/completions HTTP/1.1\r\n\r\n", 405),
    ],
    ids=range(10),
)
def test_a_bad_request_is_refused_before_it_is_whole(server, data, status):
    head, _, body = read_to_end(server.connect(data)).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status) and json.loads(body)["error"]["message"]


def test_a_client_that_sends_all_of_a_large_body_sees_the_refusal(server):
    assert server.call("/v1/completions", b" " * (17 << 20)).status == 413


def test_pipelining_chunks_and_continue(server):
    body = json.dumps({"messages": CHAT, "max_tokens": 2}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nExpect: 100-continue\r\n"
    connection = server.connect(head + b"Transfer-Encoding: chunked\r\n\r\n")
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    for byte in b"%x\r\n%s\r\n0\r\n\r" % (len(body), body):
        connection.send(bytes([byte]))
    connection.sendall(b"\n" + raw_request(prompt="a", stream=True) + LAST)
    received = read_to_end(connection)
    assert received.count(b"HTTP/1.1 200 OK") == 3
    assert received.index(b"chat.completion") < received.index(b"[DONE]") < received.index(b'"ok"')


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_leaving_frees_it(long_llama, stream):
    with serving(long_llama, "--max-queue", "3") as server:
        with server.connect(raw_request(**ENDLESS, n=3, stream=stream)):
            wait_until(lambda: server.metric("running_sequences") == 3)
            refusal = server.call("/v1/completions", {"prompt": "a"})
            assert (refusal.status, refusal.getheader("Retry-After")) == (429, "1")
        wait_until(lambda: server.metric('requests_total{route="/v1/completions",status="499"}'))
        steps = server.metric("steps_total")
        wait_until(lambda: server.metric("running_sequences") == 0)
        assert server.metric("steps_total") <= steps + 2
        assert server.metric("free_cache_tokens") == server.metric("cache_tokens")
        assert len(server.post("/v1/completions", prompt="a", n=3)["choices"]) == 3


def test_idle_connections_are_limited_and_closed(llama):
    with serving(llama, "--max-connections", "3", "--timeout", "2") as server:
        started = time.monotonic()
        idle = [server.connect(data) for data in [b"", POST, POST + b"Content-Length: 9\r\n\r\n"]]
        assert read_to_end(server.connect(LAST)).startswith(b"HTTP/1.1 429")
        assert [read_to_end(connection) for connection in idle] == [b""] * 3
        assert time.monotonic() - started >= 2
        assert server.call("/health").status == 200


def test_a_stalled_client_holds_up_nobody_and_is_dropped(long_llama):
    with serving(long_llama, "--timeout", "2") as server, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", server.port))
        settings = dict(n=16, logprobs=True, top_logprobs=20, ignore_eos=True, stream=True)
        stalled.sendall(raw_request("/v1/chat/completions", messages=CHAT, **settings))

        def others_are_served_until_it_is_dropped():
            assert server.post("/v1/completions", prompt="a", max_tokens=2)["choices"]
            return server.metric('requests_total{route="/v1/chat/completions",status="499"}')

        wait_until(others_are_served_until_it_is_dropped)


def test_sigterm_finishes_what_is_running(long_llama):
    with serving(long_llama) as server:
        idle = server.connect()
        busy = server.connect(raw_request(**ENDLESS | dict(max_tokens=1000), stream=True))
        assert busy.recv(12) == b"HTTP/1.1 200"
        server.process.send_signal(signal.SIGTERM)
        assert read_to_end(idle) == b""
        rest = read_to_end(busy)
        assert b'"finish_reason":"length"' in rest and rest.endswith(b"[DONE]\n\n\r\n0\r\n\r\n")
        assert server.process.wait(30) == 0
