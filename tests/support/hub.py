"""A mock model hub on loopback, and a tiny model that loads instantly and generates only "a"."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

HIDDEN_SIZE = 64
LAYER_COUNT = 4


def build_tiny_smollm3():
    """Return the files of the model's repository."""
    # Byte-level BPE spells an unprintable byte as a character from U+0100 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    vocabulary = [*map(chr, printable), *map(chr, range(256, 256 + 256 - len(printable))), "ab"]
    special_tokens = ["<|im_start|>", "<|im_end|>"]
    tokenizer = {
        "model": {"vocab": {text: token_id for token_id, text in enumerate(vocabulary)}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": id, "content": text, "special": True} for id, text in enumerate(special_tokens, 257)],
    }
    config = {
        "model_type": "smollm3",
        "vocab_size": 288,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": HIDDEN_SIZE,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "bos_token_id": 257,
        "eos_token_id": 258,
    }
    embeddings = np.ones((config["vocab_size"], HIDDEN_SIZE))
    embeddings[vocabulary.index("a")] = 2
    tensors = {"model.embed_tokens": embeddings, "model.norm": np.ones(HIDDEN_SIZE)}
    for layer in range(LAYER_COUNT):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}"] = np.ones(HIDDEN_SIZE)
        for name in (*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
            tensors[f"model.layers.{layer}.{name}_proj"] = np.zeros((HIDDEN_SIZE, HIDDEN_SIZE))
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": _encode_safetensors(tensors),
    }


def _encode_safetensors(tensors):
    index, values = {}, b""
    for name, tensor in tensors.items():
        start = len(values)
        values += (tensor.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
        index[f"{name}.weight"] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, len(values)]}
    header = json.dumps(index).encode()
    return len(header).to_bytes(8, "little") + header + values


class MockHub(ThreadingHTTPServer):
    """Serves `repos`, each a dict of files, and responds 403 for any other repository."""

    daemon_threads = True

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}
        self.requested_paths = []
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_ASSETS_CACHE": str(home / "assets"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        owner, name, route, _, *rest = [*self.path.removeprefix("/api/models").split("/")[1:], "", "", ""]
        files = self.server.repos.get(f"{owner}/{name}")
        if files is None:
            body = b""
        elif route == "tree":
            body = json.dumps([{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]).encode()
        else:
            body = files["/".join(rest).rstrip("/")]
        self.send_response(403 if files is None else 200)
        self.send_header("content-length", len(body))
        self.send_header("etag", hashlib.sha256(body).hexdigest())
        self.send_header("x-repo-commit", "0" * 40)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass
