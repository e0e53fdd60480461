"""HyperLogLogs, which are strings in Redis's format.

After a header ("HYLL", the encoding, three unused bytes and the last count) come the registers,
either dense or sparse.
"""

from typing import Final, cast, final

from librt.strings import read_i64_le
from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr

from shardkv.protocol.errors import ReplyError
from shardkv.store.database import KEEP_DEADLINE, Database
from shardkv.store.limits import Limits
from shardkv.store.types.hyperloglog.dense import (
    DENSE_SIZE,
    dense_histogram,
    dense_maximum,
    dense_rank,
    next_ranked,
    raise_dense,
)
from shardkv.store.types.hyperloglog.estimator import HEADER, REGISTERS, estimate, register_for
from shardkv.store.types.hyperloglog.sparse import (
    SparseEditor,
    describe_runs,
    raise_by_runs,
    sparse_histogram,
)
from shardkv.store.types.string.edited import String, Text, byte_of, editable, length_of, slice_of
from shardkv.store.value import STRING

_NOT_A_SKETCH: Final = b"WRONGTYPE Key is not a valid HyperLogLog string value."

_MAGIC: Final = b"HYLL"
_ENCODING_AT: Final = 4
_COUNT_AT: Final = 8
# This bit of the header's last byte says that the cached count is out of date.
_STALE: Final = 0x80
_DENSE: Final = 0
_SPARSE: Final = 1
_EMPTY: Final = b"HYLL\x01" + bytes(11) + b"\x7f\xff"
_BLANK: Final = _MAGIC + bytes(DENSE_SIZE - len(_MAGIC))


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class HyperLogLog:
    """A dense one edits the stored string in place.

    A sparse one is a copy until `store` is called.
    """

    def __init__(self, content: bytes | Text = _EMPTY) -> None:
        if length_of(content) < HEADER or not _has_magic(content):
            raise ReplyError(_NOT_A_SKETCH)
        self._sparse = b""
        self._dense: Text | None = None
        encoding = byte_of(content, _ENCODING_AT)
        if encoding == _SPARSE:
            self._sparse = content if isinstance(content, bytes) else bytes(content.data)
        elif encoding == _DENSE and length_of(content) == DENSE_SIZE:
            self._dense = editable(content)
        else:
            raise ReplyError(_NOT_A_SKETCH)

    def is_dense(self) -> bool:
        return self._dense is not None

    def detach(self) -> None:
        """Make later edits go to a copy, and not to the stored string."""
        if self._dense is not None:
            self._dense = self._dense.clone()

    def store(self, db: Database, key: bytes, event: bytes) -> None:
        if self._dense is None:
            db.set_string(key, self._sparse, event, KEEP_DEADLINE)
        else:
            db.changed(key, self._dense, event)

    def add(self, element: bytes, limits: Limits) -> bool:
        """Add an element, and return whether a register changed."""
        index, rank = register_for(element)
        changed = self._raise(index, rank, limits)
        if changed:
            self.forget_count()
        return changed

    def has_count(self) -> bool:
        return byte_of(self._string(), HEADER - 1) & _STALE == 0

    def forget_count(self) -> None:
        if self.has_count():
            self._overwrite(HEADER - 1, bytes([byte_of(self._string(), HEADER - 1) | _STALE]))

    def count(self) -> int:
        """Return the estimate, and cache it in the header."""
        if self.has_count():
            return read_i64_le(slice_of(self._string(), _COUNT_AT, HEADER), 0)
        if self._dense is None:
            count = estimate(sparse_histogram(self._sparse))
        else:
            count = estimate(dense_histogram(bytes(self._dense.data)))
        self._overwrite(_COUNT_AT, count.to_bytes(8, "little", signed=True))
        return count

    def make_dense(self) -> None:
        self._dense = self._dense_text()

    def become(self, union: "HyperLogLog", limits: Limits) -> None:
        """Take the registers of a union that includes this one. `union` must not be used again.

        A sparse HyperLogLog stays sparse if the result fits.
        """
        source = union._dense_text().data
        if self._dense is None:
            registers = bytes(source)
            editor = SparseEditor(self._sparse, limits.hll_sparse_bytes)
            index = next_ranked(registers, 0)
            while index < REGISTERS and editor.raise_to(index, dense_rank(source, index)):
                index = next_ranked(registers, index + 1)
            self._sparse = editor.data
            if index < REGISTERS:
                self.make_dense()
        if self._dense is not None:
            source[:HEADER] = self._dense.data[:HEADER]
            self._dense.data = source
        self.forget_count()

    def registers(self) -> vec[i64]:
        data = self._dense_text().data
        return vec[i64]([dense_rank(data, index) for index in range(REGISTERS)])

    def describe_runs(self) -> bytes:
        """Describe a sparse HyperLogLog, for PFDEBUG DECODE."""
        return describe_runs(self._sparse)

    def _string(self) -> String:
        return self._sparse if self._dense is None else self._dense

    def _overwrite(self, at: i64, piece: bytes) -> None:
        if self._dense is None:
            self._sparse = self._sparse[:at] + piece + self._sparse[at + len(piece) :]
        else:
            self._dense.write(at, piece)

    def _dense_text(self) -> Text:
        if self._dense is not None:
            return self._dense
        data = bytearray(self._sparse[:HEADER] + _BLANK[HEADER:])
        data[_ENCODING_AT] = _DENSE
        raise_by_runs(data, self._sparse)
        return Text(data)

    def _raise(self, index: i64, rank: i64, limits: Limits) -> bool:
        if self._dense is None:
            editor = SparseEditor(self._sparse, limits.hll_sparse_bytes)
            if editor.raise_to(index, rank):
                changed = editor.data is not self._sparse
                self._sparse = editor.data
                return changed
        self._dense = self._dense_text()
        return raise_dense(self._dense.data, index, rank)


def union_of(sketches: list[HyperLogLog]) -> HyperLogLog:
    """The union, as a new dense HyperLogLog."""
    dense = [sketch._dense.data for sketch in sketches if sketch._dense is not None]
    data = dense_maximum(dense) if dense else bytearray(_BLANK)
    for sketch in sketches:
        if sketch._dense is None:
            raise_by_runs(data, sketch._sparse)
    union = HyperLogLog(Text(data))
    union.forget_count()
    return union


def find_hyperloglog(db: Database, key: bytes, as_read: bool = False) -> HyperLogLog | None:
    content = db.find(key, STRING, as_read)
    if content is None:
        return None
    return HyperLogLog(content if isinstance(content, bytes) else cast(Text, content))


def _has_magic(string: String) -> bool:
    if isinstance(string, bytes):
        return string.startswith(_MAGIC)
    data = string.data
    first_half = data[0] == _MAGIC[0] and data[1] == _MAGIC[1]
    return first_half and data[2] == _MAGIC[2] and data[3] == _MAGIC[3]
