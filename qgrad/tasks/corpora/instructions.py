"""Prompts with responses, or conversations. Only the responses are scored."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qgrad.errors import SettingError, check_choice, check_whole, choices, within
from qgrad.registry import register_yielding
from qgrad.tasks.corpora.conversations import Messages, ModelText, Writer
from qgrad.tasks.corpora.corpus import parquet_batches
from qgrad.tasks.data import BatchedSplit, Data, hold_out, limited, shares_to_hold_out
from qgrad.tasks.objectives import MASKED, TokenModelling
from qgrad.tasks.readers.decoding import read_text
from qgrad.tasks.readers.json_records import is_json, nested_records
from qgrad.tasks.readers.table import key_of
from qgrad.tasks.readers.table_files import read_table
from qgrad.tasks.trained_on import TrainedOn, kept

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names


@dataclass(frozen=True)
class _Example:
    """`asked` is all that is not a response, by which copies are known."""

    asked: str
    inputs: Tensor
    targets: Tensor


class _Examples(BatchedSplit):
    """A batch is padded on the right, where no scored token of a causal model can see it."""

    def __init__(self, examples: Sequence[_Example], context: int, padding: int) -> None:
        self.examples, self.context, self.padding = examples, context, padding

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        chosen = [self.examples[at] for at in indices.tolist()]
        return self._padded(chosen, max(len(example.inputs) for example in chosen))

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """As long as the context, which is thus the shape that a model is built for."""
        inputs, targets = self._padded([self.examples[index]], self.context)
        return inputs[0], targets[0]

    def _padded(self, chosen: Sequence[_Example], length: int) -> tuple[Tensor, Tensor]:
        inputs, targets = (torch.full((len(chosen), length), filler) for filler in (self.padding, MASKED))
        for row, example in enumerate(chosen):
            inputs[row, : len(example.inputs)], targets[row, : len(example.inputs)] = example.inputs, example.targets
        return inputs, targets


@register_yielding("data", "instructions")
def instructions(
    tokenizer: Any,
    path: str,
    prompt: Any = "prompt",
    response: str = "response",
    messages: str = "messages",
    template: str = "auto",
    context: int = 512,
    val_path: str | None = None,
    test_path: str | None = None,
    val_share: float | None = None,
    test_share: float | None = None,
    limit: int | None = None,
    encoding: str | None = None,
    trained_on: TrainedOn | None = None,
) -> Data:
    """Predict the tokens of each response, from JSON Lines, JSON, CSV, TSV or Parquet.

    Args:
        prompt: The field of the prompt, or several that are joined by an empty line.
        messages: The field with a list of `role` and `content`. A record that has it needs no prompt and response.
        template: chat is the tokenizer's; plain puts the response on the next line; auto is chat if there is one.
        context: The tokens at which an example is cut off.
    """
    if tokenizer is None:
        raise SettingError(
            "Instructions need a model that brings a tokenizer: model=hf_lm, or your own with a setting `tokenizer`."
        )
    check_whole("context", context, 1)
    check_choice("template", template, ("auto", "chat", "plain"))
    if template == "auto":
        earlier = kept(trained_on, ModelText)
        template = (earlier and earlier.template) or ("plain" if tokenizer.chat_template is None else "chat")
    if template == "chat" and tokenizer.chat_template is None:
        raise SettingError("template=chat, but the tokenizer has no chat template. Name one that has: model.tokenizer.")
    prompts = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    if not prompts or not all(isinstance(name, str) for name in prompts):
        raise SettingError(f"prompt={prompt!r} must be the name of a field, or a list of them.")
    fields, writer = _Fields(prompts, response, messages, template == "chat"), Writer(tokenizer, template)
    paths = {"train": ("path", path), "val": ("val_path", val_path), "test": ("test_path", test_path)}
    files = {split: _existing(setting, name) for split, (setting, name) in paths.items() if name is not None}
    shares = shares_to_hold_out(files, val_share, test_share)
    splits = {split: _read(file, encoding, fields, writer, context) for split, file in files.items()}
    copies: dict[str, list[_Example]] = {}
    for example in splits["train"]:
        copies.setdefault(example.asked, []).append(example)
    groups = list(copies.values())
    if len(groups) <= len(shares):
        raise SettingError(f"{path} has {len(groups)} different prompts: too few to hold {' and '.join(shares)} out.")
    for split, part in zip(("train", *shares), hold_out(len(groups), *shares.values()), strict=True):
        splits[split] = [example for group in part.tolist() for example in groups[group]]
    splits["train"] = splits["train"][: len(limited(torch.arange(len(splits["train"])), limit))]
    train, val, test = (_Examples(splits[split], context, tokenizer.eos_token_id or 0) for split in paths)
    return Data(
        train=train,
        val=val,
        test=test,
        num_classes=len(tokenizer),
        vocabulary=len(tokenizer),
        objective=TokenModelling(),
        preprocessing=ModelText(tokenizer, template),
    )


def _existing(setting: str, name: str) -> Path:
    if not (file := Path(name).expanduser()).is_file():
        raise SettingError(f"{setting}={name} is not a file (looked for {file.absolute()}).")
    return file


@dataclass(frozen=True)
class _Fields:
    """Where a record has its conversation."""

    prompts: Sequence[str]
    response: str
    messages: str
    is_chat: bool

    def conversation(self, record: Mapping[str, Any]) -> Messages:
        by_key = {key_of(name): value for name, value in record.items()}
        if (listed := by_key.get(key_of(self.messages))) is not None:
            return self._listed(listed)
        for setting, name in (("response", self.response), *(("prompt", name) for name in self.prompts)):
            if key_of(name) not in by_key:
                raise SettingError(
                    f"There is no {setting}: no field '{name}', and no '{self.messages}'. Name the field in "
                    f"data.{setting} or data.messages. {choices(name, record)}"
                )
        *parts, answer = (_as_text(name, by_key[key_of(name)]) for name in (*self.prompts, self.response))
        if not answer.strip():
            raise SettingError(f"There is no response: '{self.response}' is empty. Fill it in, or remove the record.")
        return [{"role": "user", "content": "\n\n".join(filter(None, parts))}, {"role": "assistant", "content": answer}]

    def _listed(self, listed: Any) -> Messages:
        if not isinstance(listed, list) or not all(isinstance(message, Mapping) for message in listed):
            raise SettingError(f"""'{self.messages}' must be a list such as [{{"role": "user", "content": "Hi"}}].""")
        found = []
        for message in listed:
            role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
            if not isinstance(role, str) or not isinstance(content, str):
                raise SettingError(f"Each of '{self.messages}' needs a role and a content that are texts.")
            found.append({"role": _ROLES.get(role.lower(), role.lower()), "content": content})
        answers = [message["content"] for message in found if message["role"] == "assistant"]
        if not answers or not all(map(str.strip, answers)):
            raise SettingError("There is no response: a message of the role 'assistant' is missing or empty.")
        if not self.is_chat:
            raise SettingError(
                "Messages need a chat template, and the tokenizer has none or data.template is plain. Name a "
                "tokenizer that has one in model.tokenizer, or give prompts and responses."
            )
        return found


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, list | Mapping):
        raise SettingError(f"'{name}' must be a text. For a list of messages, use data.messages.")
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, default=str)


def _records(file: Path, encoding: str | None, fields: _Fields) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each with its place."""
    if file.suffix.lower() == ".parquet":
        rows = (row for batch in parquet_batches(file) for row in _transposed(batch))
        yield from ((f"{file}, row {number}", row) for number, row in enumerate(rows, 1))
    elif is_json(file, text := read_text(file, encoding)):
        yield from ((f"{file}, line {line}", record) for line, record in nested_records(file, text))
    else:
        table = read_table(file, names := [*fields.prompts, fields.response], None, encoding)
        columns = {name: [cell.strip() for cell in table.column(name).cells] for name in names}
        yield from zip((f"{file}, line {line}" for line in table.lines), _transposed(columns), strict=True)


def _transposed(columns: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _read(file: Path, encoding: str | None, fields: _Fields, writer: Writer, context: int) -> list[_Example]:
    examples, count, cut = [], 0, 0
    for place, record in _records(file, encoding, fields):
        with within(place):
            conversation = fields.conversation(record)
            tokens, scored = writer.tokens(conversation)
        count += 1
        if any(scored[1 : context + 1]):
            cut += any(scored[context + 1 :])
            own, counts = torch.tensor(tokens[: context + 1], dtype=torch.int32), torch.tensor(scored[1 : context + 1])
            asked = " ".join(message["content"] for message in conversation if message["role"] != "assistant")
            examples.append(_Example(" ".join(asked.casefold().split()), own[:-1], own[1:].where(counts, MASKED)))
    if not count:
        raise SettingError(f"{file} has no records, and so no response.")
    if not examples:
        raise SettingError(f"{file} has no response that begins within context={context} tokens. Raise data.context.")
    if cut or len(examples) < count:
        warnings.warn(
            f"Of the {count} examples in {file}, data.context={context} cuts {cut} short, and leaves out "
            f"{count - len(examples)} whose response would begin after it.",
            stacklevel=1,
        )
    return examples
