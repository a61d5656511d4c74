"""Makes the data tests' references: edge-case documents, and datasets built by megatron-core and `tokenizers`.

python reference_data.py documents FOLDER            writes edge.jsonl, and the same rows in every other format
python reference_data.py build A,B FOLDER NAME...    writes A-NAME_text_document for each file and tokenizer
"""

import gzip
import json
import random
import sys
from pathlib import Path

END_TOKENS = ("</s>", "<|endoftext|>", "[SEP]")
PIECES = ["a", "Z", " ", "  ", "\n", "\r", "\t", "'s", "'LL", "1", "234", "中", "文，", "。", "é", "e\u0301", "\u0323"]
PIECES += [
    "!",
    "<|endoftext|>",
    "<think>",
    "[MASK]",
    "\u3000",
    "\xa0",
    "😀",
    "й",
    "ا",
    "\x00",
    "_",
    "ſ",
    "'",
    '"',
    "\\",
]


def edge_documents():
    documents = ["", " ", "\n", "a<|endoftext|>b", "<|endoftext|>", "<|endoftext", "<s> a </s><mask> [MASK]", "\ufeffx"]
    documents += ["[gMASK]<sop><|user|>\n你好<|assistant|><think></think>", "e\u0301 A\u030a \u212b \u1100\u1161\u11a8"]
    documents += [
        "I'LL we'Ve it'ſ K'K",
        "1234567 ١٢٣٤ 一二三",
        "a\r\n\r\n  b\t\x00\x85\xa0\u2028\u180e\u3000c",
        "👩‍👩‍👧",
    ]
    documents += [" " * 20000 + "x", "a" * 20000, "中" * 8000, "\n" * 8000, "=" * 20000, "NaN"]
    seeded = random.Random(1)
    documents += ["".join(seeded.choices(PIECES, k=seeded.randint(1, 40))) for _ in range(3000)]
    # Real text, and one document that is longer than a batch.
    sources = [Path(module.__file__).read_text() for module in (json.decoder, random, gzip)]
    documents += [*sources, "".join(sources) * 15]
    points = [point for point in range(0, 0x33500, 7) if not 0xD800 <= point < 0xE000]
    rows = (points[start : start + 16] for start in range(0, len(points), 16))
    return documents + ["".join(f"a{chr(point)}'s 1{chr(point)}23 " for point in row) for row in rows]


def write_documents(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = edge_documents()
    lines = [json.dumps({"score": float("nan"), "text": text}, ensure_ascii=n % 2) for n, text in enumerate(texts)]
    plain = "".join(f"{line}\n" for line in lines).encode()
    (folder / "edge.jsonl").write_bytes(plain)
    lists = [[], [""], ["", "a", ""], ["one", "two three"], "alone"]
    (folder / "lists.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in lists))
    pq.write_table(pa.table({"text": lists[:-1] + [["alone"]]}), folder / "lists.parquet")

    same = folder / "same"
    same.mkdir()
    (same / "windows.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    (same / "members.json.gz").write_bytes(gzip.compress(plain[:100_001]) + gzip.compress(plain[100_001:]))
    (same / "frames.jsonl.zst").write_bytes(
        b"".join(pa.compress(part, "zstd", asbytes=True) for part in (plain[:9], plain[9:]))
    )
    plain_text, required = pa.array(texts), pa.schema([pa.field("text", pa.string(), nullable=False)])
    for name, table, options in [
        ("snappy", pa.table({"n": range(len(texts)), "text": plain_text}), {"row_group_size": 1000}),
        ("large", pa.table({"text": plain_text.cast(pa.large_string())}), {"compression": "zstd"}),
        ("dictionary", pa.table({"text": plain_text.dictionary_encode()}), {"compression": "gzip"}),
        ("required", pa.table([plain_text], schema=required), {"compression": "lz4", "data_page_version": "2.0"}),
        ("delta", pa.table({"text": plain_text}), {"column_encoding": "DELTA_BYTE_ARRAY", "use_dictionary": False}),
        ("brotli", pa.table({"text": plain_text}), {"compression": "brotli", "compression_level": 1}),
    ]:
        pq.write_table(table, same / f"{name}.parquet", **options)


def build(rows, tokenizer, prefix):
    """Builds a dataset as Megatron-LM's preprocess_data.py does with --append-eod."""
    import torch
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    added = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
    eod = next(added[token] for token in END_TOKENS if token in added)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=DType.optimal_dtype(tokenizer.get_vocab_size()))
    for row in rows:
        sentences = row["text"] if isinstance(row["text"], list) else [row["text"]]
        sequences = [ids for sentence in sentences if (ids := tokenizer.encode(sentence).ids)]
        if sequences:
            sequences[-1].append(eod)
        builder.add_document(torch.tensor(sum(sequences, [])), [len(ids) for ids in sequences])
    builder.finalize(f"{prefix}.idx")


def build_all(files, folder, *names):
    from tokenizers import Tokenizer

    for name in names:
        tokenizer = Tokenizer.from_file(f"{folder}/{name}/tokenizer.json")
        tokenizer.no_truncation()
        for file in map(Path, files.split(",")):
            rows = map(json.loads, file.read_bytes().splitlines())
            build(rows, tokenizer, f"{file.stem}-{name}_text_document")


if __name__ == "__main__":
    if sys.argv[1] == "documents":
        write_documents(Path(sys.argv[2]))
    else:
        build_all(*sys.argv[2:])
