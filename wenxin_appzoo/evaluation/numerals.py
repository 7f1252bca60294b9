"""The number that a text gives as its answer, in digits, Chinese or LaTeX. Nothing is evaluated."""

import re
from fractions import Fraction
from typing import NamedTuple

_DIGITS = dict(
    zip("零一二三四五六七八九〇壹贰叁肆伍陆柒捌玖", "0123456789" * 2, strict=True), 两="2", 兩="2"
)
_POWERS = dict(zip("十百千万亿拾佰仟萬億", (1, 2, 3, 4, 8) * 2, strict=True))
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
# Not NFKC, which would find a 2 in m².
_HALF_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
_TO_DIGITS = str.maketrans(_DIGITS | {"点": ".", "點": ".", ",": ""})

_HAN = f"[{''.join(_DIGITS)}]"
_UNIT = f"(?!千[米克瓦卡焦赫帕]|[百千]分)[{''.join(_POWERS)}]"  # 3千克 is 3 kg.
_ARABIC = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+"
_RUN = rf"(?:{_ARABIC}|{_HAN}+(?:[点點]{_HAN}+)?)"
_WHOLE = rf"(?:{_RUN}|[十拾]{_HAN}?(?:[点點]{_HAN}+)?)(?:[ ]?{_UNIT}零?{_RUN}?){{0,16}}"
_GROUP = r"\{(?:[^{}]|\{[^{}]{0,99}\}){0,99}\}"
_NUMBER = rf"""(?x)
    (?P<minus> (?<![0-9A-Za-z)%}}])-[$¥]? | 负 | 負 | 零下 )?
    (?<![0-9A-Za-z^]) (?<![A-Za-z]_) (?<![_^]\{{)
    (?:
        (?:(?P<before>{_WHOLE})又|(?P<beside>[0-9]+)(?:[ ](?=[0-9]+/)|(?=\\frac)))?
        (?: \\frac\{{(?P<top>-?[0-9.]+)\}}\{{(?P<bottom>-?[0-9.]+)\}}
          | \\frac(?P<top1>[0-9])(?P<bottom1>[0-9])
          | (?P<top2>{_ARABIC})[ ]?/[ ]?(?P<bottom2>{_ARABIC})
          | (?P<bottom3>[百千万]|{_WHOLE})分之(?P<top3>百|{_WHOLE}) )
      | (?P<mantissa>{_ARABIC})
        (?:[eE]|[ ]?(?:[×x*]|\\times|\\cdot)[ ]?10\^\{{?)
        (?P<exponent>[-+]?[0-9]{{1,3}})(?![0-9])\}}?
      | (?P<whole>{_WHOLE}) (?:[ ](?P<scale>{"|".join(_SCALES)}))?
      | \\frac{_GROUP}{_GROUP}
    )
    (?P<percent>[ ]?(?:%|percent\b))?
    (?P<more>[ ]?(?:\^|π|\\pi|√|\\sqrt))?
"""
_IDIOMS = f"(?<![{''.join(_DIGITS | _POWERS)}点之])一[半共定些般样起直切旦下]|[唯统]一"
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3}|[\u4e00-\u9fff]")
_ROOT = re.compile(r"(?:√|\\sqrt(?:\[[0-9]\])?)[ ({]?$")
_LATEX_NOISE = re.compile(
    r"\\[!,;]|\\(?=[%$])|\\left|\\right|\^\{?\\circ\}?|\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}"
)
_MARKED = (
    r"####[ ]*([^\n]*)\s*\Z",  # Elsewhere it begins a heading.
    r"<answer>((?:(?!</?answer>).)*)</answer>",
    r"(?:answer\W{0,3}(?:is|:)|答案[是为:]|答:)[\s:*]*((?:[^\n。;,.]|[,.](?=[0-9]))*)",
)


class Quantity(NamedTuple):
    value: Fraction
    is_percent: bool = False  # 50% has the value 50.


def final_number(text: str, is_key: bool = False) -> Quantity | None:
    """That in the last `\\boxed{}`, after `####`, or called the answer. Otherwise the last one.

    None if there is none, or if the answer is an expression such as 2π. An answer key
    that has no words is held to what a box is, so (3, 4) is not 4.
    """
    text = re.sub("(?<![０-９])，|，(?![０-９])", ", ", text).translate(_HALF_WIDTH)
    text = re.sub(r"\\[dt]frac", r"\\frac", text.replace("{,}", ","))
    text = _LATEX_NOISE.sub(lambda found: f" {found[1]}" if found[1] else "", text)
    if boxes := re.findall(rf"\\boxed\s*({_GROUP})", text):
        return _only_number(boxes[-1][1:-1])
    for mark in _MARKED:
        found = re.findall(mark, text, re.DOTALL | re.IGNORECASE)
        if found and (numbers := _numbers(found[-1].rpartition("=")[2])):
            return _quantity(numbers[0])  # As in "18 dollars for 9 eggs".
    if is_key and not _WORD.search(text):
        return _only_number(text)
    return _quantity(numbers[-1]) if (numbers := _numbers(text)) else None


def _only_number(text: str) -> Quantity | None:
    """It may have a unit, set apart as in "3 cm". 2x is algebra."""
    if len(numbers := _numbers(text.rpartition("=")[2])) != 1:
        return None
    found = numbers[0]
    before, after = found.string[: found.start()], found.string[found.end() :]
    is_algebra = re.search(r"[-+*/^(\[\\<>]", before) or re.match(r"[A-Za-z]|\s*[-+*(\\]", after)
    return None if is_algebra else _quantity(found)


def _numbers(text: str) -> list[re.Match[str]]:
    """A lone character is often part of a word, as in 一个 and 十分, so it is the last resort."""
    found = list(re.finditer(_NUMBER, re.sub(_IDIOMS, " ", text)))
    sure = [it for it in found if not re.fullmatch(f"{_HAN}{{1,2}}|[十拾]", it[0])]
    return sure or [it for it in found if it[0] != "一"] or found


def _quantity(found: re.Match[str]) -> Quantity | None:
    if found["more"] or _ROOT.search(found.string[max(0, found.start() - 9) : found.start()]):
        return None
    parts = {name.rstrip("123"): text for name, text in found.groupdict().items() if text}
    is_percent = "percent" in parts
    try:
        if parts.get("bottom") == "百":
            value, is_percent = _whole(parts["top"]), True
        elif "top" in parts:
            value = _whole(parts["top"]) / _whole(parts["bottom"])
            value += _whole(parts.get("before") or parts.get("beside") or "0")
        elif "mantissa" in parts:
            value = _whole(parts["mantissa"]) * Fraction(10) ** int(parts["exponent"])
        elif "whole" in parts:
            value = _whole(parts["whole"]) * _SCALES.get(parts.get("scale", ""), 1)
        else:
            return None
    except (ValueError, ZeroDivisionError):
        return None
    return Quantity(-value if "minus" in parts else value, is_percent)


def _whole(text: str) -> Fraction:
    """Runs of digits between units, as in 三百二十, 1.5万 and 1亿2000万."""
    *pieces, last = re.split(f"([{''.join(_POWERS)}])", text.replace(" ", "").translate(_TO_DIGITS))
    terms: list[tuple[Fraction, int]] = []  # Each with the power of its unit.
    for run, unit in zip(pieces[::2], pieces[1::2], strict=True):
        amount, power = Fraction(run or 0), _POWERS[unit]
        while terms and terms[-1][1] <= power:  # A larger unit multiplies those before it.
            amount += terms.pop()[0]
        if not amount and (not run or (power == 1 and terms)):  # 十五, and 一千零十.
            amount = Fraction(1)
        terms.append((amount * 10**power, power))
    rest = Fraction(last or 0)
    if terms and len(last) == 1:  # 两万五 is 25,000.
        rest *= 10 ** (terms[-1][1] - 1)
    return sum((amount for amount, _ in terms), rest)
