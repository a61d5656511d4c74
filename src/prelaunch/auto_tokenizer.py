"""Reports on which sample texts `AutoTokenizer` gives other ids than trainctl. `auto_tokenizer.rs` runs this."""

from __future__ import annotations

import importlib
import importlib.util
import json
import sys


def main() -> None:
    if importlib.util.find_spec("transformers") is None:
        return
    with open(sys.argv[1], "rb") as file:
        sample = json.load(file)
    transformers = importlib.import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(sample["folder"], trust_remote_code=False)
    different = [
        position
        for position, document in enumerate(sample["documents"])
        if tokenizer(document["text"], add_special_tokens=sample["add_special_tokens"]).input_ids != document["ids"]
    ]
    report = {"version": transformers.__version__, "class": type(tokenizer).__name__, "different": different}
    print("trainctl-report", json.dumps(report), flush=True)


main()
