"""Repairs of what profilers write wrong. Text comes here only after it has failed to parse."""

import json
import re

_STRING = r"""
    " [^"\\\x00-\x1f]*
    (?: \\ (?: ["\\/bfnrt] | u (?i: d[89ab][0-9a-f]{2} \\ud[c-f][0-9a-f]{2} | (?!d[89a-f]) [0-9a-f]{4} ) )
        [^"\\\x00-\x1f]* )*
    " (?= \s* (?: [:,}\]] | \Z ) )
"""
# A broken value may hold quotes of its own, so it ends only where the next key begins or its object closes.
_END_OF_VALUE = r""" " (?= \s* (?: ,\s*"[^"\n]{1,80}"\s*: | \}\s*(?:[,}\]]|\Z) ) ) """
# Each alternative runs to the end of the text rather than fail, which keeps the search linear.
_TOKEN = re.compile(
    rf"""
    (?: {_STRING} | :\s*{_STRING} | :(?!\s*") | ,(?!\s*[\]}}])
      | [\s{{}}\[\]]+ | -?\d[\d.eE+-]* | true | false ){{1,999}}
    | (?P<last_comma> , )
    | (?P<colon> :\s* ) " (?P<value> .*? ) (?P<value_end> {_END_OF_VALUE} | \Z )
    | " (?P<item> [^"\\]* (?: \\.? [^"\\]* )* ) (?P<item_end> " | \Z )
    | (?P<not_finite> [-+]? (?i: infinity | inf | nan(?:\(ind\))? ) )
    """,
    re.VERBOSE | re.DOTALL,
)
_SOURCE_FILE = re.compile(r"\.py\(\d+\): ")
_ESCAPES = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def repair_json(text: str) -> str:
    """Return a piece of JSON, which starts outside any string, with the faults of trace writers mended.

    Strings that were written with no escaping (backslashes, quotes, control characters) are taken literally, bare
    `inf` and `nan` become null, and a comma before a closing bracket goes. Valid JSON comes back as it is.
    """
    return _TOKEN.sub(_mend, text)


def _mend(token: re.Match[str]) -> str:
    if token["value_end"]:
        return token["colon"] + json.dumps(token["value"])
    if token["item_end"]:
        return json.dumps(token["item"])
    if token["last_comma"]:
        return ""
    return "null" if token["not_finite"] else token[0]


def restore_backslashes(frame: str) -> str:
    r"""Restore an unescaped Windows path that happened to be valid JSON, such as `torch\nn\functional.py`."""
    end = _SOURCE_FILE.search(frame)
    return frame[: end.start()].translate(_ESCAPES) + frame[end.start() :] if end else frame


def close_array(rest: str) -> str:
    """Close a bare array of events, whose writer is allowed to stop after any event."""
    rest = rest.rstrip()
    return rest if rest.endswith("]") else rest.removesuffix(",") + "]"
