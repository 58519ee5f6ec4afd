"""A GGUF file of a very small Llama, for tests that have no `gguf` package."""

import struct

import numpy as np

WIDTH, ALIGNMENT = 32, 32
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
TYPES = {int: (5, "<i"), float: (6, "<f"), str: (8, None), list: (9, None)}


def encode(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        head = struct.pack("<IQ", TYPES[type(value[0])][0], len(value))
        return head + b"".join(map(encode, value))
    return struct.pack(TYPES[type(value)][1], value)


def write(path, chat_template):
    settings = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 512,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.scores": [0.0] * len(TOKENS),
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256,
        "tokenizer.chat_template": chat_template,
    }
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.0.{part}_norm": (WIDTH,) for part in ("attn", "ffn")}
    shapes |= {f"blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
    shapes |= {f"blk.0.ffn_{part}": (WIDTH, WIDTH) for part in ("gate", "up", "down")}
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(settings)), b""
    for key, value in settings.items():
        header += encode(key) + struct.pack("<I", TYPES[type(value)][0]) + encode(value)
    for name, shape in shapes.items():
        header += encode(f"{name}.weight")
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], 0, len(data))
        data += np.random.default_rng(len(data)).normal(0, 0.1, shape).astype("<f4").tobytes()
    path.write_bytes(header + bytes(-len(header) % ALIGNMENT) + data)
