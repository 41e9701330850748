"""A real model server for tests: llama.cpp's, on loopback, with a SmolLM2 checkpoint written in its format."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from huggingface_hub import hf_hub_download
from tenacity import Retrying, stop_after_delay, wait_fixed


def write_gguf(model, path):
    import gguf
    from safetensors.torch import load_file

    config, tokenizer, chat = (
        json.loads(Path(hf_hub_download(model, f"{name}.json")).read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    vocabulary, layers = sorted(ids, key=ids.get), config["num_hidden_layers"]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    facts = {
        "block_count": layers,
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "head_count": config["num_attention_heads"],
        "head_count_kv": config["num_key_value_heads"],
        "layer_norm_rms_eps": config["rms_norm_eps"],
        "rope_freq_base": float(config["rope_theta"]),
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": vocabulary,
        "token_types": [gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in vocabulary],
        "token_merges": merges,
        "bos_token_id": ids[chat["bos_token"]],
        "eos_token_id": ids[chat["eos_token"]],
        "add_bos_token": False,
        "chat_template": chat["chat_template"],
    }
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for fact, value in facts.items():
        getattr(writer, f"add_{fact}")(value)
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(hf_hub_download(model, "model.safetensors")).items():
        weight = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its rotary pairs are neighbors, not a half apart.
            weight = weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(f"{names.get_name(name.removesuffix('.weight'))}.weight", weight)
    for part in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{part}_to_file")()
    writer.close()


@contextmanager
def serving(model, folder):
    """Gives the URL."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server, from conda-forge's llama.cpp")
    write_gguf(model, folder / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "--model", folder / "model.gguf", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", "1024", "--parallel", "1", "--threads", "1", "--offline", "--no-webui"]
    with (folder / "server.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            ask = Retrying(stop=stop_after_delay(120), wait=wait_fixed(0.2), reraise=True)
            ask(lambda: httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status())
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
