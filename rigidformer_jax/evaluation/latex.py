"""Users' text as ASCII that LaTeX prints as it reads, with no package and in the default font encoding."""

import unicodedata

from rigidformer_jax.terminal import printable

_SMALL_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau upsilon phi "
    "chi psi omega"
)
_GREEK = dict(zip(map(chr, range(0x3B1, 0x3CA)), _SMALL_GREEK.split(), strict=True))
_MATH = {letter: name for letter, name in _GREEK.items() if name != "-"}
_MATH |= {letter: _GREEK[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΦΨΩ"}
_MATH |= {"±": "pm", "\xd7": "times", "≤": "leq", "≥": "geq", "≈": "approx", "→": "to", "\xb5": "mu", "·": "cdot"}
_WORDS = {
    **{"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "<": "textless", ">": "textgreater"},
    **{"|": "textbar", "`": "textasciigrave", "°": "textdegree", "\u2013": "textendash", "\u2014": "textemdash"},
    **{"ß": "ss", "æ": "ae", "Æ": "AE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "œ": "oe", "Œ": "OE"},
}
_ESCAPES = {
    **{symbol: rf"$\{name}$" for symbol, name in _MATH.items()},
    **{symbol: rf"\{name}{{}}" for symbol, name in _WORDS.items()},
    **{symbol: rf"\{symbol}" for symbol in "#$%&_{}"},
    # Braces break ligatures, and keep the `\\` of the row above from taking a star or a bracket for its argument.
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},
    **{symbol: f"{symbol}{{}}" for symbol in "-'"},
    '"': r"\texttt{\char34}",
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def escape(text: str) -> str:
    """A character that LaTeX's own fonts lack is spelt out, as control characters are everywhere."""
    return "".join(map(_escape, unicodedata.normalize("NFC", printable(text))))


def _escape(character: str) -> str:
    if character in _ESCAPES or character.isascii():
        return _ESCAPES.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{letter}}}"
    return escape(ascii(character)[1:-1])
