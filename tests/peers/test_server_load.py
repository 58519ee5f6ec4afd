"""64 clients send 2,000 mixed requests to a server whose cache holds only a few of them."""

import contextlib
import http.client
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import random_model, serving

CLIENTS, REQUESTS, ROUNDS = 64, 2000, 4
BYTES_PER_TOKEN = 1024  # of the model's cache
CACHE_BYTES = 768 * BYTES_PER_TOKEN
MALFORMED = [b"", b"{", b"\xff\xfe", b"[" * 5000, b'{"prompt": 1}', b'{"messages": [[]]}']
MALFORMED += [b'{"prompt": [9999]}', b'{"prompt": "a", "n": 1000}', b'{"prompt": "\\ud800"}']


def valid_requests(rng, count):
    """Their prompts begin in a few ways, so that the prefix cache has work."""

    def text(most):
        return "".join(rng.choices("abcdefgh é€\n", k=rng.randint(1, most)))

    openings = [text(100) for _ in range(4)]
    for _ in range(count):
        prompt = rng.choice(openings) + text(30)
        body = {
            "seed": rng.getrandbits(32),
            "max_tokens": rng.randint(1, 32),
        }
        body |= rng.choice(
            [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 8, "n": 2}, {"stop": "e"}]
        )
        body |= rng.choice([{}, {"frequency_penalty": 1, "logit_bias": {"70": 4}}])
        body |= {"stream": rng.random() < 0.5, "return_token_ids": True}
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
        yield rng.choice(
            [
                ("chat/completions", body | {"messages": chat}),
                ("chat/completions", body | {"messages": chat, "logprobs": True}),
                ("completions", body | {"prompt": [prompt, text(20)]}),
                ("completions", body | {"prompt": prompt, "echo": True, "logprobs": 1}),
                ("embeddings", {"input": [prompt, text(20)]}),
            ]
        )


def merge(whole, part):
    """Adds a chunk's part of a choice to what came before."""
    if isinstance(whole, dict) and isinstance(part, dict):
        return whole | {key: merge(whole.get(key), value) for key, value in part.items()}
    if isinstance(whole, str | list) and part is not None:
        return whole + part
    return whole if part is None else part


@contextlib.contextmanager
def sent(server, path, body):
    link = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=300)
    with contextlib.closing(link):
        data = body if isinstance(body, bytes) else json.dumps(body)
        link.request("POST" if path.startswith("/v1") else "GET", path, data)
        yield link


def reply_to(server, path, body):
    """All of it but its id, its time and its usage, which says what was cached."""
    with sent(server, f"/v1/{path}", body) as link:
        response = link.getresponse()
        text = response.read().decode()
    if response.status != 200 or not body.get("stream"):
        whole = json.loads(text)
        return response.status, whole.get("choices", whole)
    *events, last, _ = text.split("\n\n")
    assert last == "data: [DONE]"
    choices = {}
    for event in events:
        (part,) = json.loads(event.removeprefix("data: "))["choices"]
        choices[part["index"]] = merge(choices.get(part["index"]), part)
    return 200, choices


def hang_up(server, path, body, after_a_token):
    long = {"max_tokens": 4000, "ignore_eos": True, "stream": after_a_token}
    with sent(server, f"/v1/{path}", body if path == "embeddings" else body | long) as link:
        if after_a_token:
            with link.getresponse() as response:
                response.readline()


def metrics_at_rest(server):
    for _ in range(10000):
        with sent(server, "/metrics", b"") as link:
            lines = re.findall(r"^pliant_(\S+) (\S+)$", link.getresponse().read().decode(), re.M)
        found = {name: float(value) for name, value in lines}
        assert found["cache_bytes"] <= CACHE_BYTES
        if found["requests_active"] + found["sequences_running"] + found["sequences_waiting"] == 0:
            return found
        time.sleep(0.01)
    raise AssertionError(f"requests never ended: {found}")


def resident_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024


def test_every_reply_equals_its_solo_run(tmp_path, record_property):
    rng, folder = random.Random(0), random_model(tmp_path).folder
    too_much = {"prompt": "a", "n": 8, "seed": 0, "max_tokens": 128, "ignore_eos": True}
    valid = [*valid_requests(rng, 120), ("completions", too_much)]  # which must be preempted
    cases = valid + [
        (path, body) for path in ("completions", "chat/completions") for body in MALFORMED
    ]
    with serving(folder) as server:
        solo = [reply_to(server, *case) for case in cases]
    assert [status for status, _ in solo] == [200] * len(valid) + [400] * 2 * len(MALFORMED)

    def visit(number):
        own = random.Random(number)
        if own.random() < 0.15:
            hang_up(server, *own.choice(valid), after_a_token=own.random() < 0.5)
        else:
            index = own.randrange(len(cases))
            assert reply_to(server, *cases[index]) == solo[index], cases[index]

    memory = []
    with serving(folder, "--kv-memory", CACHE_BYTES) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(ROUNDS):
            list(pool.map(visit, range(first, REQUESTS, ROUNDS)))
            metrics = metrics_at_rest(server)
            memory.append(resident_mib(server))
    record_property("resident_mib", memory)
    assert metrics["requests_cancelled_total"] > 100
    assert metrics["preemptions_total"] and metrics["cache_evictions_total"]
    assert metrics["cached_tokens_total"] and metrics["compiles_total"] == 2
    assert memory[-1] < memory[0] + 4
