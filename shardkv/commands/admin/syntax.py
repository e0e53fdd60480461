"""Reads a declaration's syntax line into the arguments that COMMAND DOCS describes."""

import re
from dataclasses import dataclass, field, replace

_PIECE = re.compile(r"[\[\]<>|]|[^\s\[\]<>|]+")
_CLOSERS = {"[": "]", "<": ">"}
_REPEAT = "..."


@dataclass(frozen=True)
class Argument:
    kind: str  # string, pure-token, oneof or block
    name: str
    token: str = ""  # the fixed word that comes first
    parts: list["Argument"] = field(default_factory=list)
    optional: bool = False
    multiple: bool = False
    token_repeats: bool = False


def parse_syntax(syntax: str) -> list[Argument]:
    """`[a]` is optional, `<a | b>` a choice, `a [a ...]` repeats, and upper case is literal."""
    pieces = _PIECE.findall(syntax)[::-1]
    choices, _ = _choices(pieces)
    if pieces:
        raise ValueError(f"unmatched {pieces[-1]} in {syntax}")
    return _with_tokens(choices[0]) if len(choices) == 1 else [_one_of(choices)]


def _choices(pieces: list[str]) -> tuple[list[list[Argument]], bool]:
    """Parse the alternatives up to a closing bracket, and say whether they end in "..."."""
    choices: list[list[Argument]] = [[]]
    repeats = False
    while pieces and pieces[-1] not in _CLOSERS.values():
        piece = pieces.pop()
        if piece == "|":
            choices.append([])
        elif piece == _REPEAT:
            repeats = True
        elif piece in _CLOSERS:
            _add_group(choices[-1], piece, pieces)
        elif piece == piece.upper():
            choices[-1].append(Argument("pure-token", piece.lower(), piece))
        else:
            choices[-1].append(Argument("string", piece))
    return choices, repeats


def _add_group(sequence: list[Argument], opener: str, pieces: list[str]) -> None:
    choices, repeats = _choices(pieces)
    if not pieces or pieces.pop() != _CLOSERS[opener]:
        raise ValueError(f"unmatched {opener}")
    group = _one_of(choices)
    optional = opener == "["
    if repeats:
        group = replace(group, multiple=True, token_repeats=bool(group.token))
        if sequence[-len(choices[0]) :] == choices[0]:
            del sequence[-len(choices[0]) :]
            optional = False
    sequence.append(replace(group, optional=optional or group.optional))


def _one_of(choices: list[list[Argument]]) -> Argument:
    parts = [_as_one(choice) for choice in choices]
    if len(parts) == 1:
        return parts[0]
    return Argument("oneof", "-or-".join(part.name for part in parts), parts=parts)


def _as_one(sequence: list[Argument]) -> Argument:
    parts = _with_tokens(sequence)
    if len(parts) == 1:
        return parts[0]
    return Argument("block", "-".join(part.name for part in parts), parts=parts)


def _with_tokens(sequence: list[Argument]) -> list[Argument]:
    """Makes a fixed word the token of the value that follows it."""
    parts: list[Argument] = []
    for part in sequence:
        follows_word = parts and parts[-1].kind == "pure-token" and not parts[-1].optional
        if follows_word and not part.token and not part.optional:
            part = replace(part, token=parts.pop().token)
        parts.append(part)
    return parts
