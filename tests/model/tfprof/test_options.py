import dataclasses

import pytest

from collector import Options
from collector.model.errors import InputError
from collector.proto.v1.tfprof_pb2 import OptionsProto


def test_options_have_every_field_of_the_proto_and_survive_it():
    options = Options(step=0, max_depth=0, hide_name_regexes=["a"], select=["bytes"], output="file:outfile=x")
    names = {field.name for field in dataclasses.fields(Options)}

    assert names | {"dump_to_file"} == set(OptionsProto.DESCRIPTOR.fields_by_name)
    assert Options.from_proto(options.to_proto()) == options


def test_json_leaves_the_defaults_of_what_it_does_not_name():
    assert Options.from_json('{"minMicros": "5", "step": 0, "max_depth": null}') == Options(min_micros=5, step=0)
    assert Options.from_json('{"dump_to_file": "out.txt"}').destination() == ("file", "out.txt")


def test_a_protos_empty_lists_take_the_defaults():
    assert Options.from_proto(OptionsProto(max_depth=3, step=-1)) == Options(max_depth=3)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"select": ["tensor_value"]}, "checkpoint"),
        ({"select": ["speed"]}, "select: 'speed'"),
        ({"order_by": "speed"}, "order_by: 'speed'"),
        ({"step": -2}, "step"),
        ({"min_bytes": 2**63}, "min_bytes"),
        ({"max_depth": 1.5}, "max_depth"),
        ({"show_name_regexes": "a.*"}, "list of texts"),
        ({"hide_name_regexes": ["\udcff"]}, "not valid text"),
        ({"output": "file"}, "outfile=PATH"),
        ({"output": "stdout:outfile=x"}, "outfile=PATH"),
    ],
)
def test_a_bad_option_is_refused_by_name(fields, words):
    with pytest.raises(InputError, match=words):
        Options(**fields)


@pytest.mark.parametrize("again", ["min_micros", "minMicros"])
def test_an_option_that_is_given_twice_must_agree(again):
    assert Options.from_json(f'{{"min_micros": 5, "{again}": 5}}') == Options(min_micros=5)
    with pytest.raises(InputError, match=f"{again} is given twice"):
        Options.from_json(f'{{"min_micros": 5, "{again}": 6}}')


@pytest.mark.parametrize("text", ["", "[]", '{"depth": 1}', '{"step": "x"}', "[" * 10_000, b"\xff"])
def test_bad_json_is_refused(text):
    with pytest.raises(InputError, match="not tfprof options"):
        Options.from_json(text)
