"""Compresses or expands the parts that a walk offers it, and keeps the db's dictionary current.

A db starts without a dictionary. The first parts that are offered become samples, and stay plain.
Once there are enough, a dictionary is trained on most of them and tried on the rest. It is adopted
if it pays and beats the one before. When the parts later compress clearly worse than in that trial,
the sampling starts again. Each failure doubles the wait for the next try.
"""

from typing import Final, final

from mypy_extensions import i64

from shardkv.store.compression.dictionary import Dictionary, train
from shardkv.store.compression.parts import Codec, CompressedParts

SHORTEST_PART: Final = 64
LONGEST_PART: Final = 512 * 1024  # Compressing it takes about 3 ms.
# Effort is counted in bytes compressed. Passing over a record or a chunk costs about so many.
PASSING_EFFORT: Final = 8
_CALL_EFFORT: Final = 64
_LEAST_SAVING: Final = 8  # A part is compressed if that saves one byte in so many.
_END_CHUNKS: Final = 2

_SAMPLE_BYTES: Final = 384 * 1024
_FEWEST_SAMPLE_BYTES: Final = 128 * 1024
_LONGEST_SAMPLE: Final = 16 * 1024
_HELD_OUT: Final = 8  # One sample in so many is kept for the trial.
_WINDOW: Final = 256 * 1024  # The ratio is checked after so many bytes.
_MOST_DRIFT: Final = 1.15
_LEAST_GAIN: Final = 1.08
# A wait is counted in bytes written, so that a load ends it too. Time counts as 16 MB a second.
WAIT_PER_SECOND: Final = 16 << 20
_SHORTEST_WAIT: Final = 1 << 20
_LONGEST_WAIT: Final = 1 << 30
# One small collection can keep an old dictionary, and no limit counts its 300 KB. So a db may have
# only a few, and one more for so many bytes of its size.
_FEW_DICTIONARIES: Final = 4
_DB_PER_DICTIONARY: Final = 2 << 20


@final
class Recoder:
    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.expands = False  # Collections are to expand their parts, and not compress them.
        self.effort_left: i64 = 0
        self.db_size: i64 = 0  # Its owner keeps it up to date.
        self.saved: i64 = 0  # A running total. Bytes that are sampled count too, as progress.
        self.trainings: i64 = 0  # How many dictionaries it has adopted.
        self._samples: list[bytes] = []
        self._sampled: i64 = 0
        self._wants_samples = codec.dictionary is None
        self._expected = 0.0  # Stored bytes for each plain one, at the last trial.
        self._offered: i64 = 0  # This and the next are of the current window.
        self._stored: i64 = 0
        self._wait: i64 = _SHORTEST_WAIT
        self.wait_left: i64 = 0  # Before the next sampling. Its owner counts it down.

    def is_resting(self) -> bool:
        """Whether nothing has paid so far, and it is too early to try again."""
        return self.codec.dictionary is None and self.wait_left > 0

    def is_sampling(self) -> bool:
        return self._sampled > 0

    def compress(self, plain: bytes, parts: CompressedParts, flattened: i64 = 0) -> bytes | None:
        """A part for `parts` to add, or None if `plain` is to stay as it is."""
        size: i64 = len(plain)
        if size < SHORTEST_PART or size > LONGEST_PART:
            return None
        dictionary = self.codec.dictionary
        if self._wants_samples or dictionary is None:
            self._take_sample(plain)
            return None
        self.effort_left -= size + _CALL_EFFORT
        frame = dictionary.compress(plain)
        part = parts.wrap(frame, dictionary, flattened) if _pays(size, len(frame)) else None
        if part is None:
            self._watch_ratio(size, size)
        else:
            self.saved += size - len(part)
            self._watch_ratio(size, len(frame) + 1)  # As in a trial, where nothing is padded.
        return part

    def recode_chunk(
        self, data: bytes, is_compressed: bool, parts: CompressedParts
    ) -> bytes | None:
        """The chunk's other form, with `parts` updated, or None if it is to stay as it is."""
        self.effort_left -= PASSING_EFFORT
        if self.expands and is_compressed:
            plain = parts.expand(data)
            parts.remove(data, len(plain) - len(data))
            self.effort_left -= len(plain)
            return plain
        part = None if self.expands or is_compressed else self.compress(data, parts)
        if part is not None:
            parts.add(part, len(data) - len(part))
        return part

    def chunks_between(self, cursor: i64, count: i64) -> tuple[i64, i64]:
        """Where to start and stop among a list's or a stream's chunks. The ends are in use."""
        spared = i64(0) if self.expands or count < 4 * _END_CHUNKS else i64(_END_CHUNKS)
        return max(cursor, spared), count - spared

    def stop_sampling(self) -> None:
        """A whole db has been offered. If it gave too few samples, it is not worth a dictionary."""
        if self._sampled >= _FEWEST_SAMPLE_BYTES:
            self._train()
        else:
            self._end_sampling(False)

    def _take_sample(self, plain: bytes) -> None:
        if self.is_resting():
            return
        sample = plain[:_LONGEST_SAMPLE]
        self._samples.append(sample)
        self._sampled += len(sample)
        self.saved += len(sample)
        if self._sampled >= _SAMPLE_BYTES:
            self._train()

    def _train(self) -> None:
        self.effort_left = 0
        samples = self._samples
        trial = samples[::_HELD_OUT]
        del samples[::_HELD_OUT]
        has_room = len(self.codec.in_use) < _FEW_DICTIONARIES + self.db_size // _DB_PER_DICTIONARY
        rival = train(samples) if has_room else None
        self._expected = _ratio_of(self.codec.dictionary, trial)
        ratio = _ratio_of(rival, trial)
        is_better = ratio * _LEAST_GAIN < self._expected
        if rival is not None and is_better:
            self.codec.dictionary = rival
            self.codec.in_use.add(rival.expand)  # A compiled class has no weak references.
            self._expected = ratio
            self.trainings += 1
        self._end_sampling(is_better)

    def _end_sampling(self, has_succeeded: bool) -> None:
        self._samples = []
        self._sampled = 0
        self._wants_samples = False
        self._wait = (
            i64(_SHORTEST_WAIT) if has_succeeded else min(self._wait * 2, i64(_LONGEST_WAIT))
        )
        self.wait_left = self._wait

    def _watch_ratio(self, size: i64, stored: i64) -> None:
        self._offered += size
        self._stored += stored
        if self._offered < _WINDOW:
            return
        ratio = float(self._stored) / float(self._offered)
        self._offered = self._stored = 0
        if self._expected == 0.0 or ratio < self._expected / _MOST_DRIFT:
            self._expected = ratio
        elif ratio > min(self._expected * _MOST_DRIFT, 1 - 1 / _LEAST_SAVING):
            self._wants_samples = self.wait_left <= 0


def _pays(size: i64, frame_size: i64) -> bool:
    return frame_size < size - size // _LEAST_SAVING


def _ratio_of(dictionary: Dictionary | None, values: list[bytes]) -> float:
    """The bytes that would be stored for each plain one."""
    if dictionary is None:
        return 1.0
    plain: i64 = 0
    stored: i64 = 0
    for value in values:
        size: i64 = len(dictionary.compress(value))
        plain += len(value)
        stored += size + 1 if _pays(len(value), size) else i64(len(value))
    return float(stored) / float(plain)
