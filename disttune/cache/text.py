"""Names and messages from a file, for a terminal or a log."""

import re

_ORDER = re.compile(r"(?<=\w) order (\d+(?:>\d+)+)")


def one_line(text: str) -> str:
    """With line breaks, escapes, bidi controls and all else that doesn't print written out, as in a repr."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shapes_text(shapes: tuple[tuple[int, ...], ...]) -> str:
    return ", ".join("x".join("*" if size < 0 else str(size) for size in shape) for shape in shapes if shape)


def layouts_in_words(inputs: str) -> str:
    """A key lists the dimensions of a permuted tensor from the largest stride down, as in `float16 order 0>2>1`."""

    def words(match: re.Match[str]) -> str:
        return " transposed" if match[1].count(">") == 1 else f" dim_order=({match[1].replace('>', ',')})"

    return _ORDER.sub(words, inputs) if ">" in inputs else inputs


def bucket_name(shapes: tuple[tuple[int, ...], ...], inputs: str, options: str) -> str:
    kinds = dict.fromkeys(kind for kind in layouts_in_words(inputs).split(", ") if kind not in ("None", "_"))
    return " ".join(filter(None, (shapes_text(shapes), ", ".join(kinds), options)))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
