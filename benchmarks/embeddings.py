"""Real embeddings, from public models on the Hugging Face Hub. They are made once, and kept."""

import functools
import itertools
import os
import re
import sysconfig
from pathlib import Path

import numpy as np


def _kept(make):
    @functools.wraps(make)
    def load(random, rows, width):
        file = Path(os.environ.get("BENCH_DATA", "build/bench"), f"{make.__name__}-{rows}.npy")
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(file, make(rows))
        return random.permutation(np.load(file))[:rows]

    return load


@_kept
def words(rows):
    """DistilGPT2's embedding of each token."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("distilbert/distilgpt2", "model.safetensors"), "np") as model:
        return model.get_tensor("transformer.wte.weight")


@_kept
def sentences(rows):
    """all-MiniLM-L6-v2's embeddings of lines of prose from Python's standard library."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    files = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"), key=lambda f: len(f.parts))
    lines = {}
    for file in files:
        if len(lines) < rows:
            found = re.findall(r"[A-Za-z]+(?: [a-z]+,?){6,}", file.read_text(errors="replace"))
            lines |= dict.fromkeys(found)
    model = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    session = onnxruntime.InferenceSession(hf_hub_download(model, "onnx/model.onnx"))
    texts, sums = sorted(list(lines)[:rows], key=len), []
    for start in range(0, rows, 256):
        batch = [np.trim_zeros(tokenizer.encode(text).ids) for text in texts[start : start + 256]]
        ids = np.array(list(itertools.zip_longest(*batch, fillvalue=0)), np.int64).T
        mask = (ids > 0).astype(np.int64)  # token 0 is padding
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
        sums.append((session.run(None, feed)[0] * mask[..., None]).sum(axis=1))
    vectors = np.concatenate(sums)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
