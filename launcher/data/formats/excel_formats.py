"""A cell's value as the text that Excel shows under its number format."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from typing import Any

from openpyxl.utils.escape import unescape

_LITERAL = r'"[^"]*"|\\.|\[[^\]]*\]|[_*].'
_DATE_FIELD = re.compile(rf"{_LITERAL}|am/pm|a/p|y+|m+|d+|h+|s+(?:\.0+)?", re.IGNORECASE)
_NUMBER_FIELD = re.compile(rf"{_LITERAL}|general|.", re.IGNORECASE)
_SECTION = re.compile(rf"(?:^|;)((?:{_LITERAL}|[^;])*)")
# Excel shows these two built-in formats in the reader's locale.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_NAMED_FIELDS = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}


def shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    return _moment(value, _sections(_LOCAL_DATES.get(cell.number_format, cell.number_format))[0])


def _sections(form: str) -> list[str]:
    """A format's parts: for positive numbers, negative numbers and zero."""
    return _SECTION.findall(form or "General")


def _literal(field: str) -> str:
    if field[0] == "[":  # a currency, as in [$€-407]; or a colour
        return field[2:-1].partition("-")[0] if field[1] == "$" else ""
    return "" if field[0] in "_*" else field[1:-1] if field[0] == '"' else field.removeprefix("\\")


def _number(value: float, form: str) -> str:
    """Excel stores a typed 1.10, 007, 15% or 1 1/2 as a number and a format."""
    exact = str(value) if isinstance(value, int) else f"{value:.15g}"
    sections = _sections(form)
    if abs(value) >= 1e15 or re.search(r"\[[<>=]", form):
        return exact
    index = 1 if value < 0 else 2 if value == 0 else 0
    if index >= len(sections) or sections[index] == "@":  # the last may be the one for text
        index = 0
    fields = _NUMBER_FIELD.findall(sections[index])
    places = [at for at, field in enumerate(fields) if field.lower() in (*"0#?@", "general")]
    first, end = (places[0], places[-1] + 1) if places else (len(fields), len(fields))
    while fields[end : end + 1] == [","]:
        end += 1
    first -= fields[first - 1 : first] == ["."]
    number = abs(Decimal(exact)) * 100 ** fields.count("%")
    body = "".join(map(_literal, fields[first:end]))
    digits = exact.lstrip("-") if body.lower() in ("general", "@") else _digits(number, body)
    if digits is None:
        return exact
    before, after = ("".join(map(_literal, part)) for part in (fields[:first], fields[end:]))
    return ("-" * (value < 0 and not index) + before + digits + after).strip()


def _digits(number: Decimal, form: str) -> str | None:
    if found := re.fullmatch(r"([#0]+ +)?[?#0]+/(\?+)", form):
        whole, part = divmod(Fraction(number).limit_denominator(10 ** len(found[2]) - 1), 1)
        if not found[1] or not part:
            return str(whole + part)
        return f"{whole} {part}" if whole else str(part)
    if found := re.fullmatch(r"0(?:\.(0+))?E\+00", form):
        return f"{float(number):.{len(found[1] or '')}E}"
    if not (found := re.fullmatch(r"([^./E]*?)(?:\.(0{0,10})([#?]{0,10}))?(,{0,4})", form)):
        return None
    mask, fixed, optional, thousands = found.groups("")
    number /= 1000 ** len(thousands)
    number = number.quantize(Decimal(1).scaleb(-len(fixed + optional)), ROUND_HALF_UP)
    whole_digits, _, decimals = f"{number:f}".partition(".")
    decimals = decimals.rstrip("0").ljust(len(fixed), "0")
    rest = list(whole_digits.lstrip("0").zfill(mask.count("0")))
    if "," in mask and rest:
        return f"{int(whole_digits):,}" + f".{decimals}" * bool(decimals)
    # Digits fill a mask such as 000-00-0000 from the right, and any left over go first.
    filled = [(rest.pop() if rest else "") if c in "0#?," else c for c in reversed(mask)]
    return "".join([*rest, *reversed(filled)]) * bool(form) + f".{decimals}" * bool(decimals)


def _moment(value: Any, form: str) -> str:
    """A date, a time or a duration."""
    elapsed = 0
    if isinstance(value, datetime.timedelta):
        elapsed = int(value.total_seconds())
        value = datetime.datetime(1900, 1, 1) + abs(value)
    fields = [(found.start(), found[0].lower()) for found in _DATE_FIELD.finditer(form)]
    units = [(at, code.strip("[]")[:1]) for at, code in fields if re.match(r"\[?[ymdhs]", code)]
    kinds = ["", *(unit for _, unit in units), ""]
    # `m` means minutes after hours or before seconds, whatever separates them.
    minutes = {at for n, (at, _) in enumerate(units) if kinds[n] == "h" or kinds[n + 2] == "s"}
    hour = "%I" if any(code in ("am/pm", "a/p") for _, code in fields) else "%H"

    def field(match: re.Match[str]) -> str:
        code, _, decimals = match[0].lower().partition(".")
        if total := re.fullmatch(r"\[(h+|m+|s+)\]", code):
            return str(elapsed // {"h": 3600, "m": 60, "s": 1}[code[1]]).zfill(len(total[1]))
        if code[0] in '"\\[_*':
            return _literal(match[0])
        if code in ("a/p", "mmmmm"):
            return value.strftime("%p" if code == "a/p" else "%b")[0]
        if code in _NAMED_FIELDS or code == "am/pm":
            return value.strftime(_NAMED_FIELDS.get(code, "%p"))
        month = "%M" if match.start() in minutes else "%m"
        text = value.strftime({"m": month, "d": "%d", "h": hour, "s": "%S", "y": "%Y"}[code[0]])
        fraction = value.strftime(".%f")[: len(decimals) + 1] if decimals else ""
        return (text if len(code) > 1 else str(int(text))) + fraction

    return _DATE_FIELD.sub(field, form)
