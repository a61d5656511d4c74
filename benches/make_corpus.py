"""make_corpus.py PACKAGES FOLDER: 145 MB of English, Chinese and code, with no repeats, from Debian packages."""

from __future__ import annotations

import gzip
import html
import importlib
import json
import random
import re
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

SOURCES = [
    ("en", "linux-doc-6.1/**/Documentation/**/*.rst.gz"),
    ("en", "python3.11-doc/**/_sources/**/*.txt"),
    ("en", "dict-gcide/**/gcide.dict.dz"),
    ("en", "perl-doc/**/*.pod"),
    ("en", "debian-handbook/**/en-US/*.html"),
    ("zh", "manpages-zh/**/man/zh_*/**/*.gz"),
    ("zh", "fortunes-zh/usr/share/games/fortunes/*"),
    ("zh", "debian-reference-zh-cn/**/*.txt.gz"),
    ("zh", "libreoffice-help-zh-cn/**/*.html"),
    ("zh", "debian-handbook/**/zh-*/*.html"),
    ("code", "golang-1.19-src/**/src/**/*.go"),
    ("code", "libpython3.11-stdlib/**/*.py"),
]


def read(path: Path) -> str:
    data = path.read_bytes()
    text = (gzip.decompress(data) if path.suffix in (".gz", ".dz") else data).decode("utf-8", "ignore")
    if path.suffix == ".html":
        text = re.sub(r"<[^>]+>", "", re.sub(r"(?s)<(script|style).*?</\1>", "", text))
        text = re.sub(r"\n\s*\n+", "\n\n", html.unescape(text))
    return text


def cut(text: str, seen: set[str], seeded: random.Random) -> Iterator[str]:
    """Cuts text into documents of log-normal lengths, and drops paragraphs that were seen before."""
    paragraphs: list[str] = []
    wanted = seeded.lognormvariate(7.8, 0.9)
    for paragraph in text.split("\n\n"):
        if len(paragraph) <= 30 or paragraph not in seen:
            seen.add(paragraph)
            paragraphs.append(paragraph)
            wanted -= len(paragraph)
        if wanted <= 0:
            yield "\n\n".join(paragraphs)
            paragraphs, wanted = [], seeded.lognormvariate(7.8, 0.9)
    yield "\n\n".join(paragraphs)


def main(packages: Path, folder: Path) -> None:
    seen: set[str] = set()
    categories: dict[str, str] = {}
    seeded = random.Random(0)
    for category, pattern in SOURCES:
        for path in sorted(packages.glob(pattern)):
            text = read(path) if path.is_file() and not path.is_symlink() and path.suffix != ".dat" else ""
            if not (category == "code" and "DO NOT EDIT" in text[:2000]):
                categories.update((document, category) for document in cut(text, seen, seeded) if document.strip())
    rows = [{"text": text, "category": category} for text, category in categories.items()]
    seeded.shuffle(rows)
    table = importlib.import_module("pyarrow").Table.from_pylist(rows)
    importlib.import_module("pyarrow.parquet").write_table(table, folder / "c.zstd.parquet", 2000, compression="zstd")
    (folder / "c.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    # The long corpus shows the speed once start-up no longer counts. It repeats no paragraph either.
    with tarfile.open(next(packages.glob("linux-source-6.1/usr/src/*.tar.xz")), "r|xz") as linux:
        for member in linux:
            if member.name.endswith(".c") and member.isfile() and (file := linux.extractfile(member)):
                documents = cut(file.read().decode("utf-8", "ignore"), seen, seeded)
                rows += [{"text": document} for document in documents if document.strip()]
    seeded.shuffle(rows)
    with (folder / "long.jsonl").open("w") as lines:
        lines.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
