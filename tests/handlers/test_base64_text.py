import pytest

from carpool.handlers.base64_text import decode_base64


@pytest.mark.parametrize("text", ["+/8=", b"+/8=", "-_8", "+/\r\n8=\n", " +/ 8== "])
def test_every_spelling_gives_the_same_bytes(text):
    assert decode_base64(text) == b"\xfb\xff"


@pytest.mark.parametrize("text", ["a", "é", "ab!d", "YQ==YQ=="])
def test_what_is_not_base64_is_refused(text):
    with pytest.raises(ValueError):
        decode_base64(text)


def test_strict_takes_line_breaks_but_not_plain_words():
    assert decode_base64("+/\r\n8=", strict=True) == b"\xfb\xff"
    with pytest.raises(ValueError):
        decode_base64("hello world", strict=True)
