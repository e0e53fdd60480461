"""Reads the strings and lists in an uncompressed RDB file, without the server's code."""

import io

_STRING, _LIST = 0, 1
_FUNCTION, _AUXILIARY, _RESIZE, _SELECT, _END = 0xF5, 0xFA, 0xFB, 0xFE, 0xFF
_COMPRESSED = b"\xc3"


def values_in(path):
    """From `(db, key)` to the value."""
    file = io.BytesIO(path.read_bytes())
    assert file.read(9).startswith(b"REDIS")
    values, db = {}, 0
    while (code := file.read(1)[0]) != _END:
        if code == _SELECT:
            db = _length(file)
        elif code == _RESIZE:
            _length(file), _length(file)
        elif code == _FUNCTION:
            _skip_string(file)
        elif code == _AUXILIARY:
            _skip_string(file), _skip_string(file)
        elif code == _LIST:
            key = _string(file)
            values[db, key] = tuple(_string(file) for _ in range(_length(file)))
        else:
            assert code == _STRING, f"the snapshot has an unknown code, {code}"
            key = _string(file)
            values[db, key] = _string(file)
    return values


def _length(file):
    """A string that is stored as an integer has the integer's size."""
    first = file.read(1)[0]
    form, low = divmod(first, 64)
    if form == 0:
        return low
    if form == 1:
        return low << 8 | file.read(1)[0]
    return int.from_bytes(file.read(4 << low)) if form == 2 else 1 << low


def _skip_string(file):
    """Libraries are compressed whatever `rdbcompression` says."""
    if file.read(1) == _COMPRESSED:
        size, _ = _length(file), _length(file)
        file.read(size)
    else:
        file.seek(-1, io.SEEK_CUR)
        _string(file)


def _string(file):
    return file.read(_length(file))
