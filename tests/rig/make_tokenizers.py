"""make_tokenizers.py DIR: fetches or builds the real tokenizers that the tests and the benchmark use.

`large` and `large-nfc` stand in for GLM's and Qwen's: they are the 151,643 ranks that Alibaba ships in its `dashscope`
package (Apache-2.0), as a tokenizer.json. The `metaspace` ones are built like Llama 2's and Mistral's, and are
trained here on some of Python's library.
"""

import base64
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

FROM_THE_HUB = {
    "gpt2": "openai-community/gpt2",
    "wordpiece": "google-bert/bert-base-cased",
    "roberta": "FacebookAI/roberta-base",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
END = "<|endoftext|>"


def fetch_ranks():
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*pip, "dashscope==2.0.2"], check=True)
        wheel = zipfile.ZipFile(next(Path(folder).glob("*.whl")))
        lines = wheel.read(next(name for name in wheel.namelist() if name.endswith("qwen.tiktoken"))).splitlines()
    return {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}


def as_bpe(ranks):
    """Returns the vocabulary and the merges, in the byte-level alphabet."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {byte: chr(byte) for byte in printable} | {byte: chr(256 + index) for index, byte in enumerate(others)}

    def spell(token):
        return "".join(letters[byte] for byte in token)

    def last_merge(token, own_rank):
        parts = [bytes([byte]) for byte in token]
        while len(parts) > 2:
            rank, at = min((ranks.get(parts[at] + parts[at + 1], len(ranks)), at) for at in range(len(parts) - 1))
            if rank >= own_rank:
                return None
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return spell(parts[0]), spell(parts[1])

    merges = (last_merge(token, rank) for token, rank in ranks.items() if len(token) > 1)
    return {spell(token): rank for token, rank in ranks.items()}, list(filter(None, merges))


def save(tokenizer, folder):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def sentence_piece(prepend_scheme, split):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=split)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=prepend_scheme, split=split)
    special, all_bytes = ["<unk>", "<s>", END], [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=8000, special_tokens=special + all_bytes, show_progress=False)
    tokenizer.train([str(file) for file in sorted(Path(tempfile.__file__).parent.glob("[a-f]*.py"))], trainer)
    # The bytes belong to the vocabulary, and are not added tokens.
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][len(special) :]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def main(root):
    for name, model in FROM_THE_HUB.items():
        snapshot_download(model, local_dir=root / name, allow_patterns=["tokenizer*.json", "config.json"])

    with_bos = Tokenizer.from_file(str(root / "gpt2/tokenizer.json"))
    with_bos.add_special_tokens(["<s>"])
    with_bos.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 50257)])
    with_bos.enable_truncation(16)  # which Megatron ignores
    save(with_bos, root / "bos")

    save(sentence_piece("first", split=False), root / "metaspace-first")
    save(sentence_piece("always", split=True), root / "metaspace-always")

    vocabulary, merges = as_bpe(fetch_ranks())
    for name, digits, is_nfc in (("large", "{1,3}", False), ("large-nfc", "", True)):
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=not is_nfc))
        if is_nfc:
            tokenizer.normalizer = normalizers.NFC()
        split = pre_tokenizers.Split(Regex(SPLIT.replace("DIGITS", digits)), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        tokenizer.decoder, tokenizer.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=False)
        tokenizer.add_special_tokens([END, "[MASK]", "[gMASK]", "<sop>", "<|user|>", "<|assistant|>"])
        tokenizer.add_tokens(["<think>", "</think>"])
        save(tokenizer, root / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
