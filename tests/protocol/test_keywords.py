import pytest

from shardkv.protocol.keywords import Keywords

WORDS = Keywords({b"EX": 1, b"EXAT": 2, b"SATURATE": 4})


@pytest.mark.parametrize(("word", "number"), [(b"EX", 1), (b"eXat", 2), (b"saturate", 4)])
def test_a_keyword_is_known_in_any_case(word, number):
    assert WORDS.number_of(word) == number


@pytest.mark.parametrize(
    "word", [b"", b"E", b"\0EX", b"\1EX", b"EX\0", b"E\xd8", b"%8", b"SATURATED", b"ASATURATE"]
)
def test_no_other_word_is_taken_for_one(word):
    assert WORDS.number_of(word) == 0
