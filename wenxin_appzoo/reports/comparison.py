"""A comparison as text for the terminal, and as a page with no script, which loads nothing."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.files import atomic_text
from wenxin_appzoo.reports.charts import TEMPLATES

Json = Mapping[str, Any]
# Control characters, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MOST_CHARACTERS = 4000  # Of one text on the page.


def describe(result: Json) -> str:
    blocks = ["\n".join(_lines(data, result["models"])) for data in result["data"]]
    warnings = "\n".join(f"Warning: {it}" for it in result["warnings"])
    return _visible("\n\n".join(filter(None, [*blocks, warnings])))


def write_page(path: Path, result: Json) -> None:
    page = TEMPLATES.get_template("comparison.html").render(result, table=_table, shown=_shown)
    with atomic_text(path) as file:
        file.write(_visible(page))


def _lines(data: Json, models: Sequence[str]) -> Iterator[str]:
    yield f"{data['path']}: {data['rows']:,} rows ({data['kind']})"
    table = [["score", "model", "value", "difference", "95% interval", ""], *_table(data, models)]
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        )
        yield "  " + "  ".join(cells).rstrip()
    for it in (it for it in data["changes"] if it["better"] or it["worse"]):
        yield "  By {score}, {model} is better on {better} row(s) and worse on {worse}.".format(
            **it
        )
    yield from (f"  Warning: {it}" for it in data["warnings"])
    yield from (f"  Note: {it}" for it in data["notes"])


def _table(data: Json, models: Sequence[str]) -> Iterator[list[str]]:
    for name, score in data["scores"].items():
        first, *values = map(_number, score["values"])
        yield [name, models[0], first, "", "", ""]
        for value, it in zip(values, score["differences"], strict=True):
            interval = " to ".join(_number(end, "+") for end in it["interval"] or ())
            yield ["", it["model"], value, _number(it["difference"], "+"), interval, it["verdict"]]


def _number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:{sign}.4f}" if not value or 1e-3 <= abs(value) < 1e4 else f"{value:{sign}.3g}"


def _shown(value: Any) -> str:
    """A cell, an output or a score."""

    def rounded(it: Any) -> Any:
        if isinstance(it, list | tuple):
            return list(map(rounded, it))
        return float(f"{it:.4g}") if isinstance(it, float) else it

    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = (
        value
        if isinstance(value, str)
        else json.dumps(rounded(value), ensure_ascii=False, default=str)
    )
    if len(text) <= _MOST_CHARACTERS:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} more characters]\n{text[-half:]}"


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(it) in "WF" for it in text)


def _visible(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
