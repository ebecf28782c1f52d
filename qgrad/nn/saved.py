"""Holds what autograd saves for the backward pass in packed form."""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from qgrad.codecs import Codec
from qgrad.codecs.base import DTYPES
from qgrad.codecs.names import CodecLike, optional_codec
from qgrad.kernels.random import draw_key
from qgrad.nn import saved_forms as forms
from qgrad.nn.quantizer import CODED_PARAMETER

# Autograd nodes, by name, that would go wrong on rounded values: they divide by them, exponentiate them, or compare
# them with something. The pattern after each says which of their saved tensors may be rounded all the same.
_EXACT = [
    (re.compile(r"\w*Norm\w*"), re.compile("input")),
    (re.compile(r"ScaledDotProduct\w*|\w*Attention\w*"), re.compile("value|output|out")),
    (re.compile(r"Div"), re.compile("self")),
    (
        re.compile(
            r"\w*(Loss|CrossEntropy|Rnn|Lstm|Gru|Linalg|dist)\w*|Log\w*|Xlogy|Sqrt|Rsqrt|Reciprocal|Prod|Cumprod|Std\w*|"
            r"Var\w*|A(min|max|sin|cos|tanh|cosh|tan2|bs)|Max(imum)?|Min(imum)?|\w*[mM]edian|Clamp\w*|Threshold|Prelu\w*|"
            r"Hard(swish|sigmoid|shrink)|Softshrink|GridSampler\w*|Tan|Erfinv|Lgamma|Digamma"
        ),
        re.compile("$^"),
    ),
]
# Where max pooling's gradient follows the saved indices. MPS, for one, looks for the maxima again in the input.
_POOLS_BY_INDICES = ("cpu", "cuda", "xpu")
# What makes a layer's weight out of a parameter.
_FROM_PARAMETER = re.compile(r"ToCopy|T|Transpose|Permute|View|UnsafeView|Expand|Clone|Split\w*|WeightNorm\w*")


def _name(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name())


def _is_parameter(x: Tensor) -> bool:
    base = x if x._base is None else x._base
    if isinstance(base, nn.Parameter) or CODED_PARAMETER in vars(base):
        return True
    node: Any = base.grad_fn
    while node is not None and _FROM_PARAMETER.fullmatch(_name(node)):  # as autocast's copy is made
        node = node.next_functions[0][0]
    return isinstance(getattr(node, "variable", None), nn.Parameter) or getattr(node, "parameter", None) is not None


class _Slot:
    """One saved tensor. It is held as it is until the node that saved it is known."""

    def __init__(self, x: Tensor) -> None:
        self.form: forms.Form = forms.AsIs(x)
        self.shape, self.requires_grad = None if x.is_nested else x.shape, x.requires_grad
        self.device = x.device


class compress_saved(TorchFunctionMode):
    """Inside this context, what autograd saves for the backward pass is held packed in `codec`.

    Parameters are left alone, and a tensor that is saved twice is packed once. ReLU masks and pooling indices stay
    exact in a few bits; so do, at full width, normalisation statistics and what else rounding would ruin. The
    forward pass is unchanged. With None for a codec it packs nothing, and only counts.

    Attributes:
        original_bytes: What autograd would have held, parameters aside.
        held_bytes: What is held instead.

    >>> layer, x = nn.Linear(64, 1), torch.randn(100, 64)
    >>> with compress_saved("int4@64:sr") as saved:
    ...     loss = layer(x).sum()
    >>> saved.original_bytes, saved.held_bytes
    (25600, 3600)
    """

    def __init__(self, codec: CodecLike | None) -> None:
        super().__init__()
        self.codec: Codec | None = optional_codec(codec)
        self.original_bytes = self.held_bytes = 0
        self._pending: list[_Slot] | None = None
        self._seen: dict[tuple[Any, ...], dict[str, weakref.ref[forms.Form]]] = {}
        self._exits: ExitStack | None = None
        self._key = 0
        self._asked_for: list[_Slot] | None = None

    def __enter__(self) -> Self:
        if self._exits is not None:
            raise RuntimeError("This compress_saved is already active.")
        # One draw, now: a later one would shift the random state that a checkpoint has put by for its rerun.
        if self.codec is not None and getattr(self.codec, "rounding", "stochastic") == "stochastic":
            self._key = draw_key()
        self._exits = ExitStack()
        self._exits.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        assert self._exits is not None
        self._exits.close()
        self._exits = None
        self._seen.clear()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._pending is not None or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return function(*args, **(kwargs or {}))
        pending = self._pending = []
        first_node = torch.autograd._get_sequence_nr()
        try:
            result = function(*args, **(kwargs or {}))
            if pending:
                self._settle_all(
                    _without_casts(pending, (args, kwargs)), [result, args[:1]], first_node
                )  # an in-place op may return nothing
        finally:
            self._pending = None
        return result

    def _pack(self, x: Tensor) -> _Slot:
        with torch._C.DisableTorchFunction():
            slot = _Slot(x)
            if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested or _is_parameter(x):
                return slot
            if self._pending is not None:
                self._pending.append(slot)
            else:  # by a custom Function or a checkpoint, of which we know only that activations need gradients
                with torch.random.fork_rng(devices=[]):
                    self._settle(slot, "lossy" if x.requires_grad and x.dim() > 1 else "exact")
            return slot

    def _unpack(self, slot: _Slot) -> Tensor:
        if self._asked_for is not None:
            self._asked_for.append(slot)
            return torch.empty(0)
        x = slot.form.restore()
        # The form may have come from another view.
        return x if slot.shape is None or x.shape == slot.shape else x.view(slot.shape)

    def _slots_of(self, node: Any, name: str) -> list[Any]:
        """What the hooks made of the tensor, or the tensors, that `node` saved under `name`."""
        if hasattr(torch._C._autograd.SavedTensor, "data"):
            raws = getattr(node, f"_raw_saved_{name}")
            return [raw.data for raw in (raws if isinstance(raws, tuple) else [raws])]
        asked_for: list[_Slot] = []
        self._asked_for = asked_for  # torch 2.9 shows a slot only to the hook that unpacks it
        try:
            getattr(node, "saved_tensors" if name == "tensors" and hasattr(node, "apply") else f"_saved_{name}")
        finally:
            self._asked_for = None
        return asked_for

    def _settle_all(self, pending: list[_Slot], results: Any, first_node: int) -> None:
        waiting = set(pending)
        for node in _new_nodes(results, first_node) if self.codec is not None else ():  # counting needs no nodes
            names = [name.removeprefix("_raw_saved_") for name in dir(node) if name.startswith("_raw_saved_")]
            slots = [(name, slot) for name in names for slot in self._slots_of(node, name)]
            for name, slot in slots:
                if isinstance(slot, _Slot) and slot in waiting:
                    waiting.remove(slot)
                    self._settle(slot, *_need(node, name, slot, dict(slots)))
        for slot in waiting:
            self._settle(slot, "exact")

    def _settle(self, slot: _Slot, need: str, make: Callable[[Tensor], forms.Form | None] | None = None) -> None:
        """Give the slot its final form, which slots of the same tensor share."""
        assert isinstance(slot.form, forms.AsIs)
        x = slot.form.tensor
        is_flat = x.is_contiguous() and getattr(self.codec, "grouping", None) != "channel"
        layout = x.numel() if is_flat else (x.shape, x.stride())
        key = StorageWeakRef(x.untyped_storage()), x.storage_offset(), layout, x.dtype, x._version
        nbytes = min(x.nbytes, x.untyped_storage().nbytes())
        self.original_bytes += nbytes * (key not in self._seen)
        known = self._seen.setdefault(key, {})
        form = next(filter(None, (known[kind]() for kind in ("as is", need) if kind in known)), None)
        if form is None:
            with torch.no_grad():
                form = self._make(x, need, make) if self.codec is not None and 0 < x.nbytes == nbytes else None
            form = form or slot.form
            known["as is" if form is slot.form else need] = weakref.ref(form)
            self.held_bytes += nbytes if form is slot.form else form.nbytes
        slot.form = form

    def _make(self, x: Tensor, need: str, make: Callable[[Tensor], forms.Form | None] | None) -> forms.Form | None:
        assert self.codec is not None
        if x.dtype not in (*DTYPES, *forms.INTEGER_DTYPES):
            return None
        if make is not None and (form := make(x)) is not None:
            return form
        if x.dtype in forms.INTEGER_DTYPES:
            return forms.pack_integers(x)
        if need != "lossy" or x.numel() < 2:
            return None
        self._key += 1
        return forms.Coded(x, self.codec, self._key)


def _without_casts(slots: list[_Slot], arguments: Any) -> list[_Slot]:
    """Autocast's copy of a frozen weight has no history to tell it by, only its shape and a new dtype."""
    frozen = [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and not x.requires_grad and _is_parameter(x)]

    def is_cast(slot: Any) -> bool:
        shape, dtype = sorted(slot.shape), slot.form.tensor.dtype
        return not slot.requires_grad and any(sorted(x.shape) == shape and x.dtype != dtype for x in frozen)

    return [slot for slot in slots if not is_cast(slot)]


def _new_nodes(results: Any, first_node: int) -> Iterator[Any]:
    outputs = [x for x in tree_leaves(results) if isinstance(x, Tensor)]
    stack, seen = [x.grad_fn for x in outputs], set()
    while stack:
        node: Any = stack.pop()
        if node is not None and node not in seen and node._sequence_nr() >= first_node:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
            yield node


def _need(node: Any, saved_as: str, slot: _Slot, slots: dict[str, Any]) -> tuple[Any, ...]:
    """What `node` needs of a tensor: a name for that and, if it has a form of its own, what makes the form."""
    name = _name(node)
    if name in ("Relu", "LeakyRelu"):
        return "positive", forms.pack_positive
    if name == "Hardtanh":
        low, high = node._saved_min_val, node._saved_max_val
        return f"between {low} and {high}", lambda x: forms.Mask((x > low) & (x < high), low, (low + high) / 2, x.dtype)
    if re.fullmatch(r"(Adaptive)?(Max|Avg)Pool\d[dD](WithIndices)?", name):
        if saved_as == "self":
            # A node that saves nothing else has no indices to follow.
            by_indices = len(slots) > 1 and slot.device.type in _POOLS_BY_INDICES
            return ("shape", forms.ShapeOnly) if "Avg" in name or by_indices else ("exact",)
        if name.startswith("Max") and isinstance(slots.get("self"), _Slot):
            window = [getattr(node, f"_saved_{part}") for part in ("kernel_size", "stride", "padding", "dilation")]
            return "windows", lambda x: forms.WindowIndices(x, slots["self"].shape[-int(name[7]) :], *window)
    if name == "Mul" and not slot.requires_grad:  # dropout on the CPU
        return "lossy", forms.pack_two_valued
    if name == "Pow" and (node.name() != "PowBackward0" or node._saved_exponent < 1):
        return ("exact",)
    rounded = next((allowed for nodes, allowed in _EXACT if nodes.fullmatch(name)), None)
    return ("lossy",) if rounded is None or rounded.fullmatch(saved_as) else ("exact",)
