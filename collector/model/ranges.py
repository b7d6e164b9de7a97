"""A set of integers kept as ranges, for sequence numbers and step numbers."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Set
from dataclasses import dataclass, field


@dataclass(slots=True)
class Ranges:
    """`edges` alternates between the first number of a range and the first number after it.

    After `shrink`, the numbers from `blurred[0]` to `blurred[1]` all count as members, though `gaps` of them are none.
    """

    edges: list[int] = field(default_factory=list)
    blurred: tuple[int, int] = (0, -1)
    gaps: int = 0

    def copy(self) -> "Ranges":
        return Ranges(list(self.edges), self.blurred, self.gaps)

    def add(self, first: int, last: int) -> None:
        """Adds both ends and all between."""
        if first > last:
            return
        left = bisect_left(self.edges, first)
        right = bisect_right(self.edges, last + 1)
        # An odd place lies within a range, which then goes on, and needs no new edge.
        opening = [] if left % 2 else [first]
        closing = [] if right % 2 else [last + 1]
        self.edges[left:right] = opening + closing

    def add_all(self, numbers: Set[int]) -> None:
        first, last = min(numbers), max(numbers)
        if last - first + 1 == len(numbers):
            self.add(first, last)
            return
        for number in sorted(numbers):
            self.add(number, number)

    def shrink(self, most: int) -> None:
        """Past so many ranges, joins the lower ones, until half as many are left. The size stays what it is."""
        if len(self.edges) <= 2 * most:
            return
        size_before = self.size
        ranges_blurred = bisect_right(self.edges, self.blurred[1]) // 2
        ranges_to_join = max(len(self.edges) // 2 - most // 2, ranges_blurred + 1)
        del self.edges[1 : 2 * ranges_to_join - 1]
        self.blurred = (self.edges[0], self.edges[1] - 1)
        self.gaps += self.size - size_before

    def __contains__(self, number: int) -> bool:
        return bisect_right(self.edges, number) % 2 == 1

    def __or__(self, other: "Ranges") -> "Ranges":
        """Exact unless one is blurred. Workers number their steps alike, so then the wider blur stands for both."""
        wider = max(self, other, key=lambda one: (one.blurred[1], one.gaps))
        both = Ranges([], wider.blurred, wider.gaps)
        for first, last in sorted(self.spans() + other.spans()):
            both.add(first, last)
        return both

    def spans(self) -> list[tuple[int, int]]:
        """The first and last number of each range."""
        return [(first, end - 1) for first, end in zip(self.edges[::2], self.edges[1::2], strict=True)]

    def within(self, first: int, last: int) -> "Ranges":
        left = bisect_right(self.edges, first)
        right = bisect_right(self.edges, last)
        opening = [first] if left % 2 else []
        closing = [last + 1] if right % 2 else []
        part = Ranges(opening + self.edges[left:right] + closing)

        low, high = max(first, self.blurred[0]), min(last, self.blurred[1])
        if low < high:  # its share of the gaps, as an estimate
            part.blurred, part.gaps = (low, high), self.gaps * (high - low) // (self.blurred[1] - self.blurred[0])
        return part

    @property
    def size(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2]) - self.gaps


def union_of(parts: Iterable[Ranges]) -> Ranges:
    whole = Ranges()
    for part in parts:
        if part != whole:  # workers mostly have the same steps
            whole |= part
    return whole
