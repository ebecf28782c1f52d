"""Where the stored files are. What `torch.save` wrote is gzipped, which makes it a seventh of the size."""

import gzip
import io
import json
from pathlib import Path

import torch

STORED = Path(__file__).resolve().parent / "stored"


def save(content, name):
    buffer, path = io.BytesIO(), STORED / f"{name}.gz"
    torch.save(content, buffer)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def load(name):
    """Only a .pickle may need more than `weights_only` allows."""
    content = gzip.decompress((STORED / f"{name}.gz").read_bytes())
    return torch.load(io.BytesIO(content), weights_only=not name.endswith(".pickle"))


def save_json(entries, name):
    """One entry a line, which keeps the file short and easy to search."""
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (STORED / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load_json(name):
    return json.loads((STORED / name).read_text())
