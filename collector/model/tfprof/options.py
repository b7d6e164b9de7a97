"""What a view counts and shows: tfprof's options as a typed, checked value."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf import json_format

from collector.model.errors import InputError
from collector.proto.v1.query_pb2 import Selector
from collector.proto.v1.tfprof_pb2 import OptionsProto
from collector.proto.v1.views_pb2 import ViewRequest

# Each measure's name in options, and its field in tfprof's result messages.
MEASURES = {
    "micros": "exec_micros",
    "accelerator_micros": "accelerator_exec_micros",
    "cpu_micros": "cpu_exec_micros",
    "bytes": "requested_bytes",
    "peak_bytes": "peak_bytes",
    "residual_bytes": "residual_bytes",
    "output_bytes": "output_bytes",
    "params": "parameters",
    "float_ops": "float_ops",
}
ORDERS = (*MEASURES, "occurrence", "name")
COLUMNS = (*MEASURES, "occurrence", "device", "op_types", "input_shapes")
EVERYTHING = (".*",)

_FILE_OUTPUTS = ("file", "timeline", "pprof")
_INT64_MAX = 2**63 - 1


class Destination(NamedTuple):
    """What the option `output` asks for. The path is empty for the kinds `none` and `stdout`."""

    kind: str
    path: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """The fields of tfprof's `OptionsProto`. The defaults show everything, slowest first, averaged over all steps.

    Regexes are RE2 and must match the whole text. `output` is `none`, `stdout`, or one of `file`, `timeline` and
    `pprof` followed by `:outfile=PATH`. A value that cannot be used raises `InputError`.
    """

    max_depth: int = 10_000
    min_bytes: int = 0
    min_peak_bytes: int = 0
    min_residual_bytes: int = 0
    min_output_bytes: int = 0
    min_micros: int = 0
    min_accelerator_micros: int = 0
    min_cpu_micros: int = 0
    min_params: int = 0
    min_float_ops: int = 0
    min_occurrence: int = 0
    step: int = -1
    order_by: str = "micros"
    account_type_regexes: Sequence[str] = EVERYTHING
    start_name_regexes: Sequence[str] = EVERYTHING
    trim_name_regexes: Sequence[str] = ()
    show_name_regexes: Sequence[str] = EVERYTHING
    hide_name_regexes: Sequence[str] = ()
    account_displayed_op_only: bool = False
    select: Sequence[str] = ("micros", "occurrence")
    output: str = "none"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(field.default, tuple):
                texts = _texts(field.name, value) or field.default
                object.__setattr__(self, field.name, texts)  # as the class is frozen
            elif field.type is int:
                _check_whole_number(field.name, value, lowest=-1 if field.name == "step" else 0)
        if self.order_by not in ORDERS:
            raise InputError(f"order_by: {self.order_by!r} is unknown; use one of {', '.join(ORDERS)}")
        for column in self.select:
            if column == "tensor_value":
                raise InputError("select: tensor_value needs a model checkpoint, which a collector never has")
            if column not in COLUMNS:
                raise InputError(f"select: {column!r} is unknown; use any of {', '.join(COLUMNS)}")
        self.destination()  # raises if `output` is not understood

    def destination(self) -> Destination:
        kind, _, argument = str(self.output).partition(":")
        key, _, path = argument.partition("=")
        if kind in ("none", "stdout") and not argument:
            return Destination(kind, "")
        if kind in _FILE_OUTPUTS and key == "outfile" and path:
            return Destination(kind, path)
        forms = ", ".join(f"{name}:outfile=PATH" for name in _FILE_OUTPUTS)
        raise InputError(f"output: {self.output!r} is not understood; use one of none, stdout, {forms}")

    def to_proto(self) -> OptionsProto:
        return OptionsProto(**dataclasses.asdict(self))

    @classmethod
    def from_proto(cls, proto: OptionsProto) -> "Options":
        """Empty texts and lists take their defaults. Numbers count as they stand: a proto cannot tell 0 from unset."""
        return cls._from_fields(proto, OptionsProto.DESCRIPTOR.fields_by_name)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Options":
        """Reads an `OptionsProto` in proto JSON. Fields that are left out take their defaults."""
        try:
            given = json.loads(text, object_pairs_hook=_each_once)
            if not isinstance(given, dict):
                raise ValueError("the top level must be an object")
            proto = json_format.ParseDict(given, OptionsProto())
        except (ValueError, RecursionError, json_format.ParseError) as error:
            raise InputError(f"not tfprof options as JSON: {str(error).splitlines()[0]}") from None
        given_names = []
        for field in OptionsProto.DESCRIPTOR.fields:
            if given.get(field.name) is not None or given.get(field.json_name) is not None:
                given_names.append(field.name)
        return cls._from_fields(proto, given_names)

    @classmethod
    def _from_fields(cls, proto: OptionsProto, names: Iterable[str]) -> "Options":
        values = {name: getattr(proto, name) for name in names}
        values = {name: value for name, value in values.items() if value != ""}
        if path := values.pop("dump_to_file", ""):
            values["output"] = f"file:outfile={path}"
        return cls(**values)


def options_of(request: ViewRequest) -> Options:
    return Options.from_proto(request.options) if request.HasField("options") else Options()


def step_selector(request: ViewRequest) -> Selector | None:
    """The request's selector, narrowed to the one step that its options ask for, if they do."""
    step = options_of(request).step
    if step < 0:
        return None
    selector = Selector()
    selector.CopyFrom(request.selector)
    selector.first_step = selector.last_step = step
    return selector


def _each_once(pairs: Sequence[tuple[str, object]]) -> dict[str, object]:
    """A JSON object, unless it gives one option two values. Proto JSON takes `min_micros` and `minMicros` alike."""
    values: dict[str, object] = {}
    for key, value in pairs:
        first_value = values.setdefault(key.replace("_", "").lower(), value)
        if first_value != value:
            raise ValueError(f"{key} is given twice, with different values")
    return dict(pairs)


def _check_whole_number(name: str, value: Any, lowest: int) -> None:
    is_integer = hasattr(value, "__index__")  # numpy's are, too
    if not is_integer or not lowest <= value <= _INT64_MAX:
        raise InputError(f"{name}: {value!r} is not a whole number from {lowest} to 2^63 - 1")


def _texts(name: str, values: object) -> tuple[str, ...]:
    # A bare text is iterable too, and would silently become one regex for each of its letters.
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name}: must be a list of texts, not {values!r}")
    texts = tuple(values)
    for text in texts:
        if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
            raise InputError(f"{name}: {text!r} is not valid text")
    return texts
