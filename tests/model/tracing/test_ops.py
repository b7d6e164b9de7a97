from hashlib import blake2b

from hypothesis import given
from hypothesis import strategies as st

from collector.model.tracing.ops import Frame, Kind, Op, Shape
from collector.wire.batches import decode_op, encode_op


def test_id_is_the_hash_that_the_proto_describes():
    op = Op("mm", "T", ("a", "bc"), (Frame("f.py", 7, "g"),), module_id=2)
    spelled_out = bytes.fromhex(
        "08000000 0200000000000000"
        "0b000000 01000000 61 02000000 6263"
        "02000000 6d6d"
        "01000000 54"
        "19000000 04000000 662e7079 08000000 0700000000000000 01000000 67"
    )
    assert op.id == int.from_bytes(blake2b(spelled_out, digest_size=8).digest(), "little")


def test_ids_are_pinned():
    assert Op("mm", "T", ("a", "bc"), (Frame("f.py", 7, "g"),), module_id=2).id == 0xFCFE40FE52038729
    assert Op("tower/é", node=True).id == 0x2593A68E8474DD60


def test_metadata_and_a_nodes_type_and_stack_are_not_identity():
    assert Op("a", "T").id == Op("a", "T", flops=3, input_shapes=(Shape(0, (2, 2)),), kind=Kind.COPY).id
    assert Op("a", node=True).id == Op("a", "T", stack=(Frame("f", 1, "g"),), node=True).id
    assert len({Op("c", scope=("ab",)).id, Op("c", scope=("a", "b")).id, Op("bc", scope=("a",)).id}) == 3


def test_the_graphs_type_wins():
    guessed, in_graph = Op("a", "Add", node=True), Op("a", "MatMul", node=True, in_graph=True)
    assert guessed.merge(in_graph).type == in_graph.merge(guessed).type == "MatMul"


descriptions = st.builds(
    Op,
    name=st.just("n"),
    node=st.just(True),
    type=st.sampled_from(["", "A", "B"]),
    in_graph=st.booleans(),
    kind=st.sampled_from(Kind),
    flops=st.integers(0, 3),
    inputs=st.sampled_from([(), ("x",), ("y", "^z")]),
    extra_types=st.sampled_from([(), ("p",), ("q",)]),
    stack=st.sampled_from([(), (Frame("f", 1, "g", 1),), (Frame("f", 2, "g"),)]),
)


@given(descriptions, descriptions, descriptions)
def test_merge_is_associative_and_commutative(a, b, c):
    assert a.merge(b) == b.merge(a)
    assert a.merge(b).merge(c) == a.merge(b.merge(c))


@given(descriptions)
def test_an_op_survives_the_wire(op):
    assert decode_op(encode_op(op)) == op
