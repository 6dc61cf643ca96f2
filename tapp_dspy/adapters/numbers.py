"""Reads numbers as models write them. A notation that could mean two numbers is refused.

Babel and `locale` need the locale in advance, and price parsers guess, so neither is used.
"""

import unicodedata
from decimal import Decimal
from fractions import Fraction

import regex

MAX_DIGITS = 1000

_SYMBOLS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212\ufe63\uff0d\u8d1f\u8ca0", "-")
    | dict.fromkeys("\u00a0\u2009\u202f", " ")
    | {"\u2019": "'", "\u2044": "/", "\u066b": ".", "\u066c": "'", "\uff0c": ",", "\uff0e": "."}
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALES |= {"千": 3, "万": 4, "萬": 4, "만": 4, "亿": 8, "億": 8, "억": 8}
# Scripts without spaces write a number directly beside a word.
_WORD_CHARACTER = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]]"
_NUMBER = regex.compile(
    rf"(?P<before>[^\d]*?)(?<!{_WORD_CHARACTER}|[.,])(?P<sign>[-+]|(?:minus|negative) )?"
    r"(?:(?-i:[A-Z]{1,2})?\p{Sc} ?(?P<sign>-)?)?"
    r"(?:(?:(?P<whole>\d+) )?(?P<numerator>\d+)/(?P<denominator>\d+)"
    r"|(?P<digits>\.\d+|\d+(?:[.,'_ ]\d+)*)(?:e(?P<exponent>[-+]?\d{1,3}))?)"
    rf"(?: ?(?P<scale>{'|'.join(_SCALES)}))?(?!{_WORD_CHARACTER})(?P<after>\D*)",
    regex.I | regex.V1,
)
# Beside any of these, the digits alone are not the number that was meant.
_NON_ANSWER_WORDS = (
    r"no|not|none|null|n/a|\w+n't|cannot|unable|unknown|unclear|sorry|insufficient|without|step"
    r"|than|below|under|above|over|least|most|up to"
)
_NUMBER_WORDS = (
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|twenty|thirty"
    r"|forty|fifty|(?:six|seven|eigh|nine)ty|point|half|halves|quarters?|thirds?|squared|cubed"
)
_SIGN_WORDS = r"minus|negative|moins|menos|meno|минус|ناقص"
_SCALE_WORDS = (
    r"(?:dozen|hundred|thousand|lakh|crore)s?|grand|k|mn|bn|mio|mrd|mln|mld|tsd|tys|mil|mila|mille"
    r"|(?:[mb]|tr)ill?(?:i[oóa][nr]|[oó]n|h|j|y[oa])\w*|tausend|tusen|duizend|tysi\w+|bin|ribu|juta"
    r"|triệu|tỷ|nghìn|ngàn|тыс\w*|тис\w*|млн|млрд|м[иі]л\w*[оа][нр]\w*|ألف|آلاف|مليون|مليار"  # noqa: RUF001
    r"|हज़?ार|लाख|करोड़"
)
_MODIFIER = regex.compile(
    rf"\b(?:{_NON_ANSWER_WORDS}|{_NUMBER_WORDS}|{_SIGN_WORDS}|{_SCALE_WORDS})\b"
    r"|[<>≤≥±√π^十百千万萬亿億兆半천백]|マイナス|마이너스|零下|ล้าน|^\s*(?-i:[MB])\b",
    regex.I,
)
_NOTATIONS = [
    (regex.compile(pattern), decimal_mark)
    for pattern, decimal_mark in [
        (r"\d*(\.\d+)?", "."),
        (r"[1-9]\d{0,2}(?P<mark>[,'_ ])\d{3}((?P=mark)\d{3})*(\.\d+)?", "."),
        (r"[1-9]\d?(,\d\d)+,\d{3}(\.\d+)?", "."),  # Indian grouping
        (r"[1-9]\d{0,2}(?P<mark>[.' ])\d{3}((?P=mark)\d{3})*(,\d+)?", ","),
        (r"\d+,\d+", ","),
    ]
]
_GROUPED_OR_DECIMAL = regex.compile(r"[1-9]\d{0,2}\.\d\d0")
_VULGAR_FRACTION = regex.compile(r"\s?([¼-¾⅐-⅞])")


def parse_number(text: str, *, is_integer: bool = False) -> Decimal | Fraction:
    """Return the one number that `text` states, or raise a ValueError that says why not."""
    text = _normalize(text)
    match = _NUMBER.fullmatch(text) if len(text) <= MAX_DIGITS else None
    if not match or _MODIFIER.search(match["before"] + " ") or _MODIFIER.search(match["after"]):
        raise ValueError("it is not one number in digits")
    sign = _parse_sign(match)
    exponent = int(match["exponent"] or 0) + _SCALES.get((match["scale"] or "").lower(), 0)
    if match["numerator"]:
        if is_integer or not int(match["denominator"]):
            raise ValueError("it is not a whole number" if is_integer else "it divides by zero")
        fraction = Fraction(int(match["numerator"]), int(match["denominator"]))
        return sign * (int(match["whole"] or 0) + fraction) * Fraction(10) ** exponent
    # "25.000" is 25000 in much of Europe. Alone it is taken as a JSON number, with its decimals.
    is_bare = text.removeprefix("-") == match["digits"] and not is_integer
    if _GROUPED_OR_DECIMAL.fullmatch(match["digits"]) and not is_bare:
        raise ValueError("it is not clear whether the point groups thousands")
    number = Decimal(f"{'-' * (sign < 0)}{_remove_grouping(match['digits'])}e{exponent}")
    if is_integer and number != number.to_integral_value():
        raise ValueError("it is not a whole number")
    return number


def split_numbers(text: str, *, is_integer: bool) -> list[str]:
    """Split one line of `text` into numbers, leaving the commas inside a number alone."""
    items: list[str] = regex.split(r"[;；、，]\s*", text)  # noqa: RUF001
    if len(items) > 1:
        return [number for item in items for number in regex.split(r",\s+", item)]
    items = regex.split(r",\s+(?:and\s+)?|\s+and\s+|,(?=-?\p{Sc}|-)", text)
    if len(items) > 1 or regex.search(r"\p{Sc}", text):
        if any(regex.search(r"\d,(?!\d{2,3}(?!\d))\d", item) for item in items):
            raise ValueError("it is not clear which commas separate the numbers")
        return items
    is_one_number = any(notation.fullmatch(text.strip("-.")) for notation, _ in _NOTATIONS[1:4])
    if is_one_number or (not is_integer and regex.fullmatch(r"-?\d+,\d+\D*", text)):
        raise ValueError("it is not clear whether this is one number or several")
    return text.split(",") if regex.fullmatch(r"[\d.,]+", text) else items


def _normalize(text: str) -> str:
    """NFKC would turn 1½ into 11/2 and 10² into 102, so each character class is mapped alone."""
    text = _VULGAR_FRACTION.sub(lambda match: " " + unicodedata.normalize("NFKC", match[1]), text)
    text = regex.sub(r"[^\P{Nd}0-9]", lambda match: str(unicodedata.digit(match[0])), text)
    if regex.search(r"(?<!\p{L})[\p{No}\p{Nl}]", text):
        raise ValueError("it is not one number in digits")
    return " ".join(text.translate(_SYMBOLS).replace("**", "").split())


def _parse_sign(match: regex.Match[str]) -> int:
    before, after = match["before"].rstrip(), match["after"]
    signs = [sign for sign in match.captures("sign") if sign != "+"]
    if regex.fullmatch(r" ?\p{Sc}?-(?: ?\p{Sc}| [A-Z]{3})?", after):
        signs.append("-")
    elif before.endswith("("):
        # Accountants write a negative amount so, but "(45)" may also be an aside.
        is_amount = regex.fullmatch(r"\((?=.*[\p{Sc}.,])[^()]+\)", match[0])
        signs += ["-"] if is_amount else ["?", "?"]
    if len(signs) > 1 or regex.search(r"-[ \p{Sc}(]*(?:[A-Z]{3})?$", before):
        raise ValueError("it is not clear whether the number is negative")
    return -1 if signs else 1


def _remove_grouping(digits: str) -> str:
    for notation, decimal_mark in _NOTATIONS:
        if notation.fullmatch(digits):
            whole, mark, decimals = digits.partition(decimal_mark)
            return str(regex.sub(r"\D", "", whole)) + (f".{decimals}" if mark else "")
    raise ValueError("it is not one number in digits")
