import pytest

from collector.model.tracing.ops import Frame
from collector.model.watching.lines import line_of

LAUNCHER = "/usr/lib/python3.11/multiprocessing/process.py"
INSTALLED = "/env/lib/python3.11/site-packages/trainer/loop.py"
TORCH = "/env/lib/python3.11/site-packages/torch/nn/functional.py"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["<string>", LAUNCHER, "train.py", "model.py", "torch/nn/functional.py"], "model.py"),
        (["/job/train.py", INSTALLED, TORCH], "/job/train.py"),
        (["train.py", "json/encoder.py", "<built-in>"], "train.py"),
        (["/job/train.py", "/src/collector/adapters/pytorch/hooks.py"], "/job/train.py"),
        (["<frozen runpy>", LAUNCHER, INSTALLED, TORCH], INSTALLED),
    ],
)
def test_the_line_is_the_innermost_outside_libraries(files, expected):
    assert line_of([Frame(file, 7, "f") for file in files]) == f"{expected}:7:f"


def test_library_code_alone_has_no_line():
    assert line_of([Frame(LAUNCHER, 1, "run"), Frame(TORCH, 2, "relu")]) == ""
    assert line_of([]) == ""


@pytest.mark.parametrize("name", ["<listcomp>", "<genexpr>", "<lambda>", "Set.decode.<locals>.<lambda>"])
def test_an_anonymous_function_goes_by_its_holder(name):
    callers = [Frame("data.py", 90, "<module>", 1), Frame("data.py", 21, "decode", 20), Frame("data.py", 5, "apply", 4)]
    assert line_of([*callers, Frame("data.py", 22, name, 22)]) == "data.py:22:decode"
