"""What one execution of a collective did. Events carry it as text, in the column `collective`."""

import re
from functools import lru_cache
from typing import NamedTuple

# Searched in this order in a name, which is in lower case and has only its letters left.
_OPERATIONS = {
    "reduce_scatter": re.compile("reducescatter"),
    "all_reduce": re.compile("allreduce|crossdevicereduce|quickreduce|collectivereduce|crossreplicasum|psum"),
    "all_gather": re.compile("allgather|collectivegather"),
    "all_to_all": re.compile("alltoall|all2all"),
    "broadcast": re.compile("broadcast|bcast"),
    "barrier": re.compile("barrier"),
    "send_recv": re.compile("sendrecv|permute"),
    "send": re.compile("send"),
    "recv": re.compile("recv"),
    "dispatch": re.compile("dispatch"),
    "combine": re.compile("combine"),
    "reduce": re.compile("reduce"),
    "gather": re.compile("gather"),
    "scatter": re.compile("scatter"),
}
_TEXT = re.compile(r"(\S*) ([0-9]{1,18}) ([0-9]{1,9}) (.*)", re.DOTALL)
_ARGUMENTS = re.compile(r"[<(].*", re.DOTALL)


class CollectiveCall(NamedTuple):
    """What is unknown is empty or 0. `input_bytes` are those that this worker hands in."""

    operation: str = ""
    input_bytes: int = 0
    group_size: int = 0
    group: str = ""

    def text(self) -> str:
        return f"{self.operation} {self.input_bytes} {self.group_size} {self.group}"

    def completed_by(self, other: "CollectiveCall") -> "CollectiveCall":
        return CollectiveCall(
            self.operation or other.operation,
            self.input_bytes or other.input_bytes,
            self.group_size or other.group_size,
            self.group or other.group,
        )


@lru_cache(maxsize=4096)
def parse_call(text: str) -> CollectiveCall:
    """Any other text than that of `CollectiveCall.text` says nothing."""
    parts = _TEXT.fullmatch(text)
    return CollectiveCall(parts[1], int(parts[2]), int(parts[3]), parts[4]) if parts else CollectiveCall()


@lru_cache(maxsize=4096)
def operation_of(name: str) -> str:
    """One spelling for the names of kernels and ops: `ncclKernel_AllReduce_RING` is `all_reduce`. Empty if unknown."""
    function = _ARGUMENTS.sub("", name.replace("(anonymous namespace)", ""))
    letters = re.sub("[^a-z2]", "", function.lower())
    return next((operation for operation, spellings in _OPERATIONS.items() if spellings.search(letters)), "")
