"""tokenizing_peers.py upstream|gigatoken JSONL TOKENIZER PREFIX: runs a baseline for `data tokenize`."""

from __future__ import annotations

import functools
import importlib
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from typing import Any

PEER, JSONL, TOKENIZER, PREFIX = sys.argv[1:]
END = "<|endoftext|>"


@functools.cache
def tokenizer() -> Any:
    return importlib.import_module("tokenizers").Tokenizer.from_file(f"{TOKENIZER}/tokenizer.json")


def encode(line: bytes) -> list[int]:
    return [*tokenizer().encode(json.loads(line)["text"]).ids, tokenizer().token_to_id(END)]


def upstream() -> None:
    """Tokenizes as Megatron-LM's preprocess_data.py does, and prints the CPU seconds, excluding loading."""
    indexed = importlib.import_module("megatron.core.datasets.indexed_dataset")
    torch = importlib.import_module("torch")
    builder = indexed.IndexedDatasetBuilder(f"{PREFIX}.bin", indexed.DType.optimal_dtype(tokenizer().get_vocab_size()))
    before = sum(os.times()[:4])
    with multiprocessing.get_context("fork").Pool(2) as pool, open(JSONL, "rb") as lines:
        for ids in pool.imap(encode, lines, 32):
            builder.add_document(torch.tensor(ids), [len(ids)])
        pool.close()
        pool.join()
    builder.finalize(f"{PREFIX}.idx")
    print(sum(os.times()[:4]) - before)


def gigatoken() -> None:
    """Tokenizes with gigatoken, and prints the seconds, excluding imports. Writes only the .bin, with no fsync."""
    library, numpy, awkward = map(importlib.import_module, ("gigatoken", "numpy", "awkward"))
    began = time.perf_counter()
    fast = library.Tokenizer.from_json(Path(TOKENIZER, "tokenizer.json").read_bytes())
    documents = fast.encode_files(library.JsonlFileSource([JSONL], field="text"))
    ids, ends = awkward.to_numpy(awkward.flatten(documents)), numpy.cumsum(awkward.to_numpy(awkward.num(documents)))
    numpy.insert(ids, ends, fast.encode(END)[0]).view(numpy.int32).tofile(f"{PREFIX}.bin")
    print(time.perf_counter() - began)


if __name__ == "__main__":
    {"upstream": upstream, "gigatoken": gigatoken}[PEER]()
