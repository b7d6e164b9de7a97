"""The regexes of a view's options. RE2 matches in linear time, so no pattern can hang a query."""

from collections.abc import Sequence

import re2

from collector.model.errors import InputError, LimitError

MAX_REGEXES = 200
MAX_INSTRUCTIONS = 20_000


class Patterns:
    """The regexes of one option. A text matches if any of them matches all of it."""

    def __init__(self, option: str, regexes: Sequence[str]) -> None:
        if len(regexes) > MAX_REGEXES:
            raise LimitError(f"{option}: {len(regexes)} regexes are more than the limit of {MAX_REGEXES}")
        self.everything = ".*" in regexes
        self._compiled = [_compile(option, regex) for regex in regexes if regex != ".*"]
        if sum(regex.programsize for regex in self._compiled) > MAX_INSTRUCTIONS:
            raise LimitError(f"{option}: compiles to more than {MAX_INSTRUCTIONS} instructions; repeat less")
        self._answers: dict[str, bool] = {}

    def match(self, text: str) -> bool:
        if self.everything:
            return True
        if not self._compiled:
            return False
        if text not in self._answers:
            data = text.encode()
            self._answers[text] = any(regex.fullmatch(data) for regex in self._compiled)
        return self._answers[text]


def _compile(option: str, regex: str) -> "re2._Regexp":
    settings = re2.Options()
    settings.log_errors = False
    settings.never_capture = True
    try:
        return re2.compile(regex.encode(), settings)
    except re2.error as error:
        cause = error.args[0]
        if isinstance(cause, bytes):
            cause = cause.decode(errors="replace")
        raise InputError(f"{option}: {regex[:80]!r} is not a usable RE2 regex: {cause[:120]!r}") from None
