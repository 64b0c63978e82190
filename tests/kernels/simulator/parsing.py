"""From PTX text to a list of instructions."""

import functools
import re
from typing import NamedTuple

import numpy as np

LANES = np.arange(32)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_LABEL = re.compile(r"[\s{}]*([\w$]+):(?!:)")


class Address(NamedTuple):
    base: str | np.ndarray
    offset: int | list  # coordinates, after a tensor map


class Instruction(NamedTuple):
    name: str
    modifiers: list[str]
    operands: list  # names, constants as arrays, addresses, and lists for vectors
    predicate: str | None
    negated: bool


class Code(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, list[int]]  # inline assembly may repeat one


def in_every_lane(value):
    return np.full(32, value % 2**64, np.uint64)


def _operand(text):
    text = text.strip()
    if text[0] == "{":
        return [_operand(part) for part in text[1:-1].split(",")]
    if text[0] == "[":
        base, separator, rest = re.fullmatch(r"\[\s*([^+,\s]+)\s*([+,]?)(.*)\]", text).groups()
        return Address(_operand(base), _operand(rest) if separator == "," else int(rest.strip() or 0))
    if re.match(r"-?\d", text):
        return in_every_lane(int(re.sub("^0[fF]", "0x", text).rstrip("U"), 0))
    return text


@functools.lru_cache(maxsize=16)
def parse(ptx):
    header, body = re.search(
        r"\.entry(.*?)\n\{(.*?)\n\}\s*\.file", re.sub("//.*", "", ptx), re.DOTALL
    ).groups()
    code = Code(re.findall(r"\w+_param_\d+", header), [], {})
    for statement in re.sub(r"\.loc\s.*", "", body).split(";"):
        while label := _LABEL.match(statement):
            code.labels.setdefault(label[1], []).append(len(code.instructions))
            statement = statement[label.end() :]
        statement = statement.lstrip("{} \t\n")
        if statement and statement[0] != ".":
            negated, predicate, opcode, rest = _STATEMENT.match(statement).groups()
            name, *modifiers = opcode.split(".")
            operands = [_operand(text) for text in _OPERAND.findall(rest)]
            code.instructions.append(Instruction(name, modifiers, operands, predicate, bool(negated)))
    return code
