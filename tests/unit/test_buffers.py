"""Cutting and copying tensors of any strides as one sequence of bytes."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from rankgroup._collectives.message import Inbox
from rankgroup._transport import buffers

CPU = torch.device("cpu")


@st.composite
def pairs(draw):
    """Random bytes, and zeros of the same dtype and shape. Each has its own strides."""
    dtype = draw(st.sampled_from([torch.uint8, torch.int16, torch.float32, torch.complex128]))
    shape = draw(st.lists(st.integers(0, 5), max_size=4))

    def strided(fill):
        order, step = draw(st.permutations(range(len(shape)))), draw(st.integers(1, 2))
        whole = fill([shape[dim] * step for dim in order] + [dtype.itemsize]).view(dtype)[..., 0]
        return whole[(slice(None, None, step),) * len(shape)].permute([order.index(dim) for dim in range(len(shape))])

    return (
        strided(lambda shape: torch.randint(1, 256, shape, dtype=torch.uint8)),
        strided(lambda shape: torch.zeros(shape, dtype=torch.uint8)),
    )


def bytes_of(parts):
    return b"".join(part.numpy().tobytes() for part in parts)


@given(st.lists(pairs(), min_size=1, max_size=4), st.integers(1, 300))
def test_chunks_hold_the_same_bytes_whatever_the_strides(pairs, size):
    sources, sinks = zip(*pairs, strict=True)
    expected = bytes_of(sources)
    sent = [buffers.packed(chunk, CPU).clone() for chunk in buffers.chunks(sources, size)]
    assert [bytes_of([each]) for each in sent] == [expected[i : i + size] for i in range(0, len(expected), size)]
    for buffer, chunk in zip(sent, buffers.chunks(sinks, size), strict=True):
        buffers.unpack(buffer, chunk)
    assert bytes_of(sinks) == expected


@given(st.lists(pairs(), min_size=1, max_size=4))
def test_a_message_fills_tensors_with_other_strides(pairs):
    sources, sinks = zip(*pairs, strict=True)
    buffers.append(message := bytearray(b"x"), sources)
    buffers.fill(sinks, memoryview(message)[1:])
    assert message[1:] == bytes_of(sources) == bytes_of(sinks)


@given(pairs())
def test_a_copy_between_any_strides(pair):
    buffers.copy(*pair)
    assert bytes_of(pair[:1]) == bytes_of(pair[1:])


def test_what_was_sent_from_a_gpu_takes_that_route_to_a_rank_without_one():
    output = torch.zeros(3)
    inbox = Inbox([output], b'[[false, "float32", 3]]', 12, lambda: CPU)
    assert (len(inbox.payload.host), len(inbox.payload.device)) == (0, 1)
    inbox.payload.device[0].fill_(2)
    inbox.close(call=None)
    assert output.tolist() == [2, 2, 2]
