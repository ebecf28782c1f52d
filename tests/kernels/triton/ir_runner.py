"""Runs what Triton's compiler makes of a kernel, its IR, on CPU tensors.

The interpreter runs a kernel's Python, and the compiler reads that Python in ways of its own.
A value is a torch tensor. Whole numbers and pointers are int64s, wrapped to their width.
"""

import ctypes
import re

import numpy as np
import torch

FLOATS = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FLOATS |= {"f8E4M3FN": torch.float8_e4m3fn, "f8E5M2": torch.float8_e5m2}
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<)?(i\d+|bf16|f8E\w+|f\d\d)\b")
PLAIN = {
    **{f"add{kind}": torch.add for kind in "if"},
    **{f"sub{kind}": torch.sub for kind in "if"},
    **{f"mul{kind}": torch.mul for kind in "if"},
    **dict.fromkeys(("maximumf", "maxsi", "maxui"), torch.maximum),
    **dict.fromkeys(("minimumf", "minsi", "minui"), torch.minimum),
    **dict.fromkeys(("divsi", "divui"), lambda a, b: torch.div(a, b + (b == 0), rounding_mode="trunc")),
    **dict.fromkeys(("remsi", "remui"), lambda a, b: torch.fmod(a, b + (b == 0))),
    **dict.fromkeys(("shrsi", "shrui"), torch.bitwise_right_shift),
    **dict.fromkeys(("absf", "absi"), torch.abs),
    **{"andi": torch.bitwise_and, "ori": torch.bitwise_or, "xori": torch.bitwise_xor, "shli": torch.bitwise_left_shift},
    **{"maxnumf": torch.fmax, "minnumf": torch.fmin, "precise_divf": torch.div, "floor": torch.floor},
    "select": lambda mask, a, b: torch.where(mask != 0, a, b),
    "join": lambda a, b: torch.stack((a, b), -1),
    **dict.fromkeys(("extf", "extsi", "extui", "trunci", "truncf", "sitofp", "uitofp", "fptosi"), lambda x: x),
}
COMPARISONS = {name: getattr(torch, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def size_of(kind):
    return FLOATS[kind].itemsize if kind in FLOATS else max(int(kind[1:]) // 8, 1)


def typed(x, kind):
    if kind in FLOATS:
        return x.to(FLOATS[kind])
    return x.long() & 1 if kind == "i1" else x.long().to(WORDS[size_of(kind)]).long()


def bits_of(x):
    return x.contiguous().view(WORDS[x.itemsize]).long() if x.is_floating_point() else x


def from_bits(x, kind):
    return x.to(WORDS[size_of(kind)]).view(FLOATS[kind]) if kind in FLOATS else typed(x, kind)


def parsed(lines):
    """The operations up to the end of a region, each with its own regions."""
    operations = []
    for line in lines:
        if line.startswith("}"):
            return operations, line
        regions = []
        end = line
        while end.endswith("{"):
            region, end = parsed(lines)
            regions.append(region)
        operations.append((line + " " + end * bool(regions), regions))
    return operations, ""


class Program:
    def __init__(self, tensors, index, count, dot):
        self.spans = [(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in tensors]
        self.index, self.count, self.dot, self.values = index, count, dot, {}

    def memory(self, pointers, mask, kind):
        """An array over the one tensor that the pointers must lie in, and their places there."""
        size, wanted = size_of(kind), pointers[mask != 0].numpy()
        first, last = (wanted.min(), wanted.max() + size) if len(wanted) else (self.spans[0][0],) * 2
        assert any(start <= first and last <= start + length for start, length in self.spans), "out of bounds"
        assert not (wanted % size).any(), "misaligned"
        array = np.frombuffer((ctypes.c_char * int(last - first)).from_address(int(first)), f"i{size}")
        return array, (wanted - first) // size

    def run(self, operations, *arguments):
        for line, regions in operations:
            if line.startswith("^"):
                self.values.update(zip(re.findall(r"%[\w.-]+", line), arguments, strict=True))
                continue
            names, name, rest = re.match(r'(?:(.*?) = )??"?[a-z]+\.([\w.]+)"?(.*)', line).groups()
            pairs = re.findall(r"(%[\w.-]+) = ", rest)
            operands = [self.values[each] for each in re.findall(r"%[\w.#-]+", re.sub(r"%[\w.-]+ = ", "", rest))]
            if name in ("yield", "reduce.return", "condition", "return"):
                return operands
            results = (
                self.control(name, pairs, operands, regions, rest) if regions else self.compute(name, operands, rest)
            )
            if names:
                first, _, several = names.partition(":")
                targets = [f"{first}#{at}" for at in range(int(several))] if several else names.split(", ")
                self.values.update(zip(targets, results if isinstance(results, list) else [results], strict=True))
        return []

    def control(self, name, names, operands, regions, text):
        if name == "if":
            return self.run(regions[0] if operands[0] else regions[1] if regions[1:] else [])
        if name == "for":
            carried = operands[3:]
            for at in range(*map(int, operands[:3])):
                self.values.update(zip(names, [torch.tensor(at), *carried], strict=True))
                carried = self.run(regions[0])
            return carried
        if name == "while":
            while True:
                self.values.update(zip(names, operands, strict=True))
                goes_on, *operands = self.run(regions[0])
                if not goes_on:
                    return operands
                operands = self.run(regions[1], *operands)
        assert name == "reduce", name
        (x,), axis = operands, int(re.search(r"axis = (\d+)", text)[1])
        while x.shape[axis] > 1:
            (x,) = self.run(regions[0], *x.chunk(2, axis))
        return x.squeeze(axis)

    def compute(self, name, operands, text):
        types = TYPE.findall(re.sub(r"\{.*?\}", "", text).partition(" : ")[2]) or [("", "", "i1")]
        shape, (_, is_pointer, kind), source = [int(n) for n in types[-1][0].split("x")[:-1]], types[-1], types[0][2]
        word = (text.split() or [""])[0].strip(",")
        if name.endswith("ui") or name == "uitofp" or (name == "cmpi" and word.startswith("u")):
            operands = [x & ((1 << min(int(source[1:]), 63)) - 1) for x in operands]
        match name:
            case "constant":
                literal = re.sub(r"dense<(.*)>", r"\1", word).replace("true", "1").replace("false", "0")
                if literal.startswith("0x"):
                    return from_bits(torch.full(shape, (int(literal, 16) + 2**63) % 2**64 - 2**63), kind)
                number = (
                    torch.tensor(float(literal), dtype=torch.float64) if kind in FLOATS else torch.tensor(int(literal))
                )
                return typed(number, kind).expand(shape)
            case "get_program_id" | "get_num_programs":
                return torch.tensor(self.index if name == "get_program_id" else self.count)
            case "make_range":
                return torch.arange(shape[0]) + int(re.search(r"start = (\d+)", text)[1])
            case "splat" | "broadcast":
                return operands[0].expand(shape)
            case "expand_dims" | "reshape":
                return operands[0].reshape(shape)
            case "trans":
                return operands[0].permute(*map(int, re.search(r"i32: (.*?)>", text)[1].split(", ")))
            case "split":
                return list(operands[0].unbind(-1))
            case "addptr":
                return operands[0] + operands[1] * size_of(source)
            case "bitcast":
                return operands[0] if is_pointer else from_bits(bits_of(operands[0]), kind)
            case "cmpi" | "cmpf":
                a, b = (x.double() if x.is_floating_point() else x for x in operands)
                result, unordered = COMPARISONS[word[-2:]](a, b), a.isnan() | b.isnan()
                return torch.where(unordered, word.startswith("u"), result).long()
            case "fp_to_fp":
                largest = torch.finfo(FLOATS[kind]).max if size_of(kind) == 1 else torch.inf
                return typed(operands[0].float().clamp(-largest, largest), kind)
            case "dot":
                return self.dot(*operands, text)
            case "load" | "store" | "atomic_rmw":
                return self.access(name, operands, source, word)
            case "barrier":
                return None
        return typed(PLAIN[name](*operands), kind)

    def access(self, name, operands, kind, operation):
        pointers, rest = operands[0], operands[1 + (name != "load") :]
        mask = (rest[0] if rest else torch.ones_like(pointers)) != 0
        array, places = self.memory(pointers, mask, kind)
        found = bits_of(rest[1]).clone() if rest[1:] else torch.full(pointers.shape, 0x55)
        found[mask] = torch.from_numpy(array[places].astype(np.int64))
        if name != "load":
            new = bits_of(operands[1])[mask].numpy().astype(array.dtype)
            if name == "store":
                array[places] = new
            else:
                view = {"max": array.dtype, "umax": f"u{array.itemsize}"}[operation]
                np.maximum.at(array.view(view), places, new.view(view))
        return from_bits(found, kind)


def passed(kind, value):
    """The arguments that the kernel was not compiled for, in order."""
    if isinstance(kind, tuple):
        return [each for pair in zip(kind, value, strict=True) for each in passed(*pair)]
    return [] if kind == "constexpr" else [value]


def run(kernel, launch, dot):
    """Run a `compiled` kernel on the arguments of its launch. `dot` forms the sums of a `tt.dot`."""
    text = re.sub(r" ?loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", "", kernel.asm["ttir"])
    lines = iter([line.strip() for line in text.splitlines() if not line.startswith("#")])
    ((header, (body,)),) = parsed(lines)[0][0][1][0]
    given = passed(tuple(kernel.src.signature.values()), launch.arguments)
    arguments = dict(zip(re.findall(r"(%[\w.-]+):", header), given, strict=True))
    tensors = [x for x in arguments.values() if isinstance(x, torch.Tensor)]
    for index in range(launch.programs):
        program = Program(tensors, index, launch.programs, dot)
        for name, x in arguments.items():
            program.values[name] = torch.tensor(x.data_ptr() if isinstance(x, torch.Tensor) else x)
        program.run(body)
