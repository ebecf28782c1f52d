"""Each release's folder of stored files. What `torch.save` wrote is gzipped, which makes it a seventh of the size."""

import gzip
import io
import json
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Release:
    name: str
    commit: str

    @property
    def folder(self):
        return Path(__file__).resolve().parent / self.name / "stored"

    def save(self, content, name):
        buffer, path = io.BytesIO(), self.folder / f"{name}.gz"
        torch.save(content, buffer)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(buffer.getvalue(), mtime=0))

    def load(self, name):
        """Only a .pickle may need more than `weights_only` allows."""
        content = gzip.decompress((self.folder / f"{name}.gz").read_bytes())
        return torch.load(io.BytesIO(content), weights_only=not name.endswith(".pickle"))

    def save_json(self, entries, name):
        """One entry a line, which keeps the file short and easy to search."""
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        (self.folder / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def load_json(self, name):
        return json.loads((self.folder / name).read_text())


V1, V2 = Release("v1", "a97444e"), Release("v2", "abb00f2")
