from librt.strings import BytesWriter

from shardkv.protocol.spans import write_span


def test_every_span_is_copied_exactly():
    data = bytes(range(170, 250))
    for end in range(len(data) + 1):
        for start in range(end + 1):
            out = BytesWriter()
            out.write(b"<")
            write_span(out, data, start, end)
            assert out.getvalue() == b"<" + data[start:end]
