"""A text file for language modelling, one character a token."""

from torch import Tensor

from qgrad.errors import SettingError, check_whole
from qgrad.registry import register
from qgrad.tasks.data import BatchedSplit, Data, check_shares
from qgrad.tasks.objectives import LanguageModelling
from qgrad.tasks.preprocessing import Characters
from qgrad.tasks.readers.decoding import existing_file, read_text
from qgrad.tasks.trained_on import TrainedOn, kept


class _Passages(BatchedSplit):
    """Stretches of `context` tokens. The target of each token is the next."""

    def __init__(self, tokens: Tensor, context: int, stride: int) -> None:
        self.passages = tokens.unfold(0, context + 1, stride)

    def __len__(self) -> int:
        return len(self.passages)

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        passages = self.passages[indices]
        return passages[:, :-1].long(), passages[:, 1:].long()


@register("data", "text")
def text(
    path: str,
    context: int = 128,
    stride: int | None = None,
    val_share: float = 0.05,
    test_share: float = 0.05,
    encoding: str | None = None,
    trained_on: TrainedOn | None = None,
) -> Data:
    """Predict each next character of a file. Its first part is for training, then come validation and test.

    Args:
        context: The characters of one example.
        stride: The characters from one training example to the next; by default they do not overlap.
    """
    check_whole("context", context, 1)
    stride = context if stride is None else stride
    check_whole("stride", stride, 1)
    check_shares(val_share, test_share)
    content = read_text(existing_file(path), encoding).strip("\n")
    val, test = (round(share * len(content)) for share in (val_share, test_share))
    sizes = [len(content) - val - test, val, test]
    if min(sizes) <= context:
        raise SettingError(
            f"{path} gives {sizes[0]}, {val} and {test} characters for training, validation and test, and each needs "
            f"more than context={context}. Shorten data.context, or change data.val_share and data.test_share."
        )
    characters = kept(trained_on, Characters) or Characters("".join(sorted(set(content))))
    parts, vocabulary = characters.tokens(content, path).split(sizes), len(characters.alphabet)
    return Data(
        train=_Passages(parts[0], context, stride),
        val=_Passages(parts[1], context, context),
        test=_Passages(parts[2], context, context),
        num_classes=vocabulary,
        vocabulary=vocabulary,
        objective=LanguageModelling(),
        preprocessing=characters,
    )
