"""torch.compile's side of `make gpu-check`. It compiles one workload, prints how far its results
are from Pliant's, waits for a line on standard input, and then prints its times.

Usage: torch_peer.py kv-update|prefill|decode|train FOLDER cuda|cpu
"""

import json
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

DEVICE = sys.argv[-1]
ROUNDS = 6
DTYPES = {"BF16": "bfloat16", "F32": "float32", "F64": "float64", "I32": "int32", "I64": "int64"}

Tensors = dict[str, torch.Tensor]
# A distance from Pliant's results, and for each measure a function and how many units it runs.
Prepared = tuple[float, dict[str, tuple[Callable[[], Any], int]]]


def workload() -> str:
    return "generate" if sys.argv[1] in ("prefill", "decode") else sys.argv[1]


def model_folder() -> Path:
    return Path(sys.argv[2], workload())


def load(path: Path) -> Tensors:
    """Reads a safetensors file to the device."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            begin, end = (start + offset for offset in entry["data_offsets"])
            flat = torch.frombuffer(data[begin:end], dtype=getattr(torch, DTYPES[entry["dtype"]]))
            tensors[name] = flat.reshape(entry["shape"]).to(DEVICE)
    return tensors


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A rehearsal on the CPU traces, and builds nothing."""
    if DEVICE == "cpu":
        options = {**options, "backend": "aot_eager", "mode": None}
    made: Callable[..., Any] = torch.compile(function, fullgraph=True, **options)
    return made


def distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    ours, theirs = ours.double().flatten(), theirs.double().flatten()
    return float((ours - theirs).norm() / theirs.norm())


def kv_update(weights: Tensors, results: Tensors) -> Prepared:
    cache, table, projection = (
        torch.zeros_like(results["cache"]),
        weights["table"],
        weights["projection"],
    )
    ids = results["ids"][None]
    prompt, singles = ids[:, :-32].clone(), [x.clone() for x in ids[:, -32:].split(1, 1)]

    @compiled
    def update(ids: torch.Tensor, seen: int) -> tuple[int, torch.Tensor, int]:
        count = ids.shape[1]
        keys = functional.linear(functional.embedding(ids, table), projection)
        positions = torch.arange(seen, seen + count, device=ids.device)
        cache.index_copy_(2, positions, keys.view(1, count, 8, 128).transpose(1, 2))
        return seen + count, positions, max(seen - 1055, 0)

    def steps() -> None:
        for i, single in enumerate(singles):
            update(single, prompt.shape[1] + i)

    update(prompt, 0)
    steps()
    measures = {"prefill": (lambda: update(prompt, 0), 1), "step": (steps, len(singles))}
    return distance(cache, results["cache"]), measures


def short_name(name: str) -> str:
    """As "3_q" for "model.layers.3.self_attn.q_proj.weight"."""
    name = re.sub(r"model\.|layers\.|self_attn\.|mlp\.|_proj|\.weight", "", name)
    return name.replace(".", "_")


class Llama(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """With a static cache of `capacity` tokens if that is not 0."""

    def __init__(self, weights: Tensors, capacity: int) -> None:
        super().__init__()
        config = json.loads((model_folder() / "config.json").read_bytes())
        self.layers = config["num_hidden_layers"]
        self.size = config["hidden_size"] // config["num_attention_heads"]
        self.epsilon = config.get("rms_norm_eps", 1e-6)
        self.weights = torch.nn.ParameterDict({short_name(k): x for k, x in weights.items()})
        rate = -math.log(config.get("rope_theta", 10000)) / (self.size // 2)
        self.register_buffer(
            "frequencies", (torch.arange(self.size // 2, device=DEVICE) * rate).exp()
        )
        self.register_buffer("places", torch.arange(capacity, device=DEVICE))
        keys = self.weights["0_k"].detach()
        shape = (1, keys.shape[0] // self.size, capacity, self.size)
        for i in range(2 * self.layers):
            self.register_buffer(f"cache{i}", keys.new_zeros(shape))

    def norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], self.epsilon)

    def linear(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, self.weights[name])

    def attend(self, x: torch.Tensor, layer: int, positions: torch.Tensor) -> torch.Tensor:
        q, k, v = (
            self.linear(x, f"{layer}_{name}").unflatten(-1, (-1, self.size)).transpose(1, 2)
            for name in "qkv"
        )
        angles = positions[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        q, k = (
            torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(v.dtype)
            for a, b in (q.chunk(2, -1), k.chunk(2, -1))
        )
        mask = None
        if self.places.shape[0]:
            keys = getattr(self, f"cache{2 * layer}").index_copy_(2, positions, k)
            values = getattr(self, f"cache{2 * layer + 1}").index_copy_(2, positions, v)
            if x.shape[1] == 1:
                k, v, mask = keys, values, (self.places <= positions).view(1, 1, 1, -1)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=bool(q.shape[1] != k.shape[1])
        )
        return self.linear(mixed.transpose(1, 2).flatten(2), f"{layer}_o")

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(ids, self.weights["embed_tokens"])
        for i in range(self.layers):
            x = x + self.attend(self.norm(x, f"{i}_input_layernorm"), i, positions)
            h = self.norm(x, f"{i}_post_attention_layernorm")
            h = functional.silu(self.linear(h, f"{i}_gate")) * self.linear(h, f"{i}_up")
            x = x + self.linear(h, f"{i}_down")
        last = x[:, -1] if self.places.shape[0] else x
        return self.linear(self.norm(last, "norm"), "embed_tokens")


def generator(weights: Tensors, results: Tensors) -> tuple[Llama, torch.Tensor, torch.Tensor]:
    torch.set_grad_enabled(False)
    prompt = results["prompt"][None]
    model = Llama(weights, prompt.shape[1] + len(results["continuation"]))
    for buffer in model.buffers():
        torch._dynamo.mark_static_address(buffer)
    return model, prompt, torch.arange(prompt.shape[1], device=DEVICE)


def distance_of_scores(logits: torch.Tensor, results: Tensors, first: int) -> float:
    """Compares the log-probabilities of the generated tokens, from the `first` on. They count from
    that of a uniform guess, so that a wrong model is far away."""
    tokens = results["continuation"][first : first + len(logits), None]
    theirs = logits.float().log_softmax(-1).gather(1, tokens)
    ours = results["logprobs"][len(results["prompt"]) - 1 + first :][: len(logits)]
    uniform = -math.log(logits.shape[1])
    return distance(ours - uniform, theirs - uniform)


def prefill(weights: Tensors, results: Tensors) -> Prepared:
    model, prompt, positions = generator(weights, results)
    run = compiled(model, mode="reduce-overhead")
    found = distance_of_scores(run(prompt, positions), results, 0)
    return found, {"prefill": (lambda: run(prompt, positions), 1)}


def decode(weights: Tensors, results: Tensors) -> Prepared:
    model, prompt, positions = generator(weights, results)
    model(prompt, positions)
    tokens = [x.clone() for x in results["continuation"][:-1].view(-1, 1, 1)]
    places = [torch.tensor([prompt.shape[1] + i], device=DEVICE) for i in range(len(tokens))]

    def step(token: torch.Tensor, place: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(token, place)
        return logits, logits.argmax(-1, keepdim=True)

    run = compiled(step, mode="reduce-overhead")
    logits = []
    for token, place in zip(tokens, places, strict=True):
        torch.compiler.cudagraph_mark_step_begin()
        logits.append(run(token, place)[0].clone())

    def steps() -> None:
        """The tokens stay on the device, so the host never waits."""
        token = tokens[0]
        for place in places:
            torch.compiler.cudagraph_mark_step_begin()
            token = run(token, place)[1].clone()

    return distance_of_scores(torch.cat(logits), results, 1), {"decode": (steps, len(places))}


def train(weights: Tensors, results: Tensors) -> Prepared:
    model = Llama(weights, 0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0, fused=True)
    batches = []
    for lengths in results["lengths"]:
        positions = torch.arange(int(lengths.max()), device=DEVICE)
        ids = results["text"][positions].repeat(len(lengths), 1)
        targets = ids.roll(-1, 1).masked_fill(positions + 1 >= lengths[:, None], -100)
        for tensor, axis in ((ids, 1), (positions, 0), (targets, 1)):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        batches.append((ids, positions, targets))

    @compiled
    def loss_of(ids: torch.Tensor, positions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(ids, positions).flatten(0, 1), targets.flatten())

    def epoch() -> torch.Tensor:
        losses = []
        for batch in batches:
            loss = loss_of(*batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)

    return distance(epoch(), results["losses"]), {"step": (epoch, len(batches))}


def seconds_for(function: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def main(name: str, folder: str) -> None:
    prepare = {"kv-update": kv_update, "prefill": prefill, "decode": decode, "train": train}[name]
    own_weights = Path(folder, f"{name}.weights.safetensors")
    weights = load(own_weights if name == "kv-update" else model_folder() / "model.safetensors")
    results = load(Path(folder, f"{workload()}.results.safetensors"))
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the compilers print
    start = time.perf_counter()
    found, measures = prepare(weights, results)
    ready = {"distance": found, "compile seconds": time.perf_counter() - start}
    for function, _ in [*measures.values()] * 3:
        function()
    print(json.dumps(ready), file=reports, flush=True)
    sys.stdin.readline()
    times = {
        measure: statistics.median(seconds_for(function) for _ in range(ROUNDS)) / units
        for measure, (function, units) in measures.items()
    }
    print(json.dumps(times), file=reports, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:3])
