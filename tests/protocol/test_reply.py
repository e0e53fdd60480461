import pytest
from librt.strings import BytesWriter

from shardkv.protocol.reply import Reply, write_command


@pytest.mark.parametrize(
    ("method", "args", "resp2", "resp3"),
    [
        ("ok", [], b"+OK\r\n", None),
        ("simple", [b"PONG"], b"+PONG\r\n", None),
        ("error", [b"ERR a\r\n+b"], b"-ERR a  +b\r\n", None),
        ("integer", [-(2**63)], b":-9223372036854775808\r\n", None),
        ("bulk", [b"a\r\n"], b"$3\r\na\r\n\r\n", None),
        ("bulk_or_null", [b""], b"$0\r\n\r\n", None),
        ("text", ["é"], b"$2\r\n\xc3\xa9\r\n", None),
        ("bulk_array", [[b"a", b""]], b"*2\r\n$1\r\na\r\n$0\r\n\r\n", None),
        ("bulk_or_null", [None], b"$-1\r\n", b"_\r\n"),
        ("null_array", [], b"*-1\r\n", b"_\r\n"),
        ("double", [1.5], b"$3\r\n1.5\r\n", b",1.5\r\n"),
        ("verbatim", [b"hi"], b"$2\r\nhi\r\n", b"=6\r\ntxt:hi\r\n"),
        ("map", [6], b"*12\r\n", b"%6\r\n"),
        ("set", [2], b"*2\r\n", b"~2\r\n"),
        ("push", [3], b"*3\r\n", b">3\r\n"),
        (
            "tree",
            [{"a": [1, None]}],
            b"*2\r\n$1\r\na\r\n*2\r\n:1\r\n$-1\r\n",
            b"%1\r\n$1\r\na\r\n*2\r\n:1\r\n_\r\n",
        ),
    ],
)
def test_encodings(method, args, resp2, resp3):
    for reply, expected in [(Reply(), resp2), (Reply(resp3=True), resp3 or resp2)]:
        getattr(reply, method)(*args)
        assert reply.take() == expected


@pytest.mark.parametrize("size", [1, 1_000_000])
def test_taking_empties_the_buffer(size):
    reply = Reply()
    reply.raw(bytes(size))
    assert reply.size() == size
    assert reply.take() == bytes(size)
    reply.ok()
    assert reply.take() == b"+OK\r\n"


def test_a_command_is_an_array_of_bulks():
    out = BytesWriter()
    write_command(out, b"GET", [b"k"])
    assert out.getvalue() == b"*2\r\n$3\r\nGET\r\n$1\r\nk\r\n"


@pytest.mark.parametrize("kept", range(5))
def test_replies_with_large_values_can_be_cut_back_to_any_earlier_one(kept):
    values = [b"a", b"b" * 20_000, b"c" * 70_000, b"d"]
    reply, sizes = Reply(), [0]
    for value in values:
        reply.bulk(value)
        sizes.append(reply.size())
    reply.truncate(sizes[kept])
    reply.ok()
    expected = b"".join(b"$%d\r\n%b\r\n" % (len(value), value) for value in values[:kept])
    assert reply.size() == len(expected) + 5
    assert reply.take() == expected + b"+OK\r\n"
    assert reply.size() == 0
