"""Measures a full layout search for 2,048 devices, against the time that Python takes to import torch."""

import statistics
import sys
import tempfile
from pathlib import Path

from measuring import Report, timed

MODELS = {
    "A dense model of 405B parameters": "layers = 126\nhidden = 16384\nffn = 53248\nheads = 128\n"
    "kv_heads = 8\nvocab = 128256",
    "A model of 235B parameters with 128 experts": "layers = 94\nhidden = 4096\nheads = 64\nkv_heads = 4\n"
    "head_dim = 128\nvocab = 151936\nexperts = 128\ntop_k = 8\nexpert_ffn = 1536",
}
OPTIONS = "plan model.toml --hardware H200 --devices 2048 --global-batch 8192 --sequence-length 32768"
RUNS = 9


def main() -> int:
    trainctl, report = Path(sys.argv[1]).resolve(), Report()
    with tempfile.TemporaryDirectory(prefix="trainctl-bench-") as name:
        folder = Path(name)
        for model, text in MODELS.items():
            (folder / "model.toml").write_text(text)
            lines = [(trainctl, *OPTIONS.split()), (sys.executable, "-c", "import torch")]
            ours, peers = (1000 * statistics.median(timed(folder, *line) for _ in range(RUNS)) for line in lines)
            report.row(model, ours, peers, "ms", 1)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
