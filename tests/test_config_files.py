import codecs
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8train.config_files import read_config
from fp8train.text_files import read_text

ENCODINGS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
]
LINE = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"))


@given(st.lists(LINE), st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r"]))
def test_text_reads_alike_however_it_was_saved(tmp_path_factory, lines, saved_as, line_end):
    path, (mark, encoding) = tmp_path_factory.getbasetemp() / "text", saved_as
    path.write_bytes(mark + line_end.join(lines).encode(encoding))
    assert read_text(path, "text") == "\n".join(lines)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "é",
        "×÷",
        "# coding: cp1252\né",
        "±§¶•ªº" * 50,
        "╔═╗\x1b[0m" * 900,
        "{}<>|&^%" * 900 + "é",
    ],
    ids=lambda text: ascii(text[:8]),
)
def test_unicode_is_never_taken_for_something_else(text, encoding, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(path, "text") == text


@pytest.mark.parametrize(
    ("content", "text", "guess"),
    [
        ("“café”\r\n".encode("cp1252"), "“café”\n", "Windows-1252"),
        ("±§¶•ªº".encode("cp1252") * 900, "±§¶•ªº" * 900, "Windows-1252"),
        (codecs.BOM_UTF8 + b"a: 1 # \x80", "a: 1 # €", "Windows-1252"),
        ("naïve ".encode() + "café".encode("cp1252"), "naÃ¯ve café", "Windows-1252"),
        (b"caf\xe9\x81", "café\x81", "Latin-1"),
    ],
    ids=["prose", "symbols", "marked", "mixed", "undefined"],
)
def test_other_bytes_are_read_with_a_warning(content, text, guess, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.warns(UserWarning, match=f"a.txt' is not valid UTF-8, so all of it .* as {guess}"):
        assert read_text(path, "text") == text


@pytest.mark.parametrize(("end", "warned"), [("é".encode(), 0), (b"\xe9", 1)])
def test_the_last_byte_of_a_large_file_counts(end, warned, tmp_path, recwarn):
    (path := tmp_path / "a.txt").write_bytes(b"a b " * 3_000_000 + end)
    assert read_text(path, "text")[-3:] == "b é" and len(recwarn) == warned


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", {}),
        ("a:\xa0\n\xa0 b:\xa0x\xa0y", {"a": {"b": "x\xa0y"}}),
        (r'{"out": "\ud83d\ude00\\\""}', {"out": '\U0001f600\\"'}),
        (r'{"a": "x\u2028\u007f\/", "b": "${a}"}', dict.fromkeys("ab", "x\u2028\x7f/")),
        ("a: [007, 0x10, 1_000, 010.5, 1.000, '0100']", {"a": [7, 16, 1000, 10.5, 1.0, "0100"]}),
        ("# nothing\n", {}),
        ("---\nlr: 1e-3  # note\nb: ${lr}", {"lr": 0.001, "b": 0.001}),
        ('{\n\t"lr": 1E-3,\n\t"exclude": ["*.a"]\n}\n', {"lr": 0.001, "exclude": ["*.a"]}),
    ],
)
def test_configs(content, expected, tmp_path):
    (path := tmp_path / "a.yaml").write_text(content, encoding="utf-8")
    assert read_config(path) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\nb:\n\tc: 2\n", "is not valid YAML: line 3: .*; indent with spaces"),
        (b"a: 1\na: 2\n", "is not valid YAML: line 2: found duplicate key a"),
        (b"exclude: *.head\n", "line 1: .*; a pattern that starts with \\* needs quotes"),
        (b'{"a": 1, "a": 2}', "found duplicate key a"),
        (b"- a\n", "must hold lines of the form 'key: value'"),
        (b"steps=3\n", "must hold lines of the form 'key: value'"),
        (b"a: ${b}\n", "key 'a': Interpolation key 'b' not found"),
        (b"a: ???\n", "key 'a': Missing mandatory value"),
        ("a: 1".encode("utf-16-le"), "holds zero bytes"),
        ("a: 1".encode("utf-16")[:-1], "UTF-16 that is damaged"),
        (b"[1]", "must hold lines of the form 'key: value'"),
        (b"a: {margin: 010}", "YAML would read 010 for 'margin' in base 8 or 60; write a decimal"),
        (b'{"a": [-0_100]}', "YAML would read -0_100 for 'a'"),
        (b"a: !!int '0100'", "YAML would read 0100 for 'a'"),
        (b"a: 1:30", "YAML would read 1:30 for 'a'"),
        (b"a: 1:30.5", "YAML would read 1:30.5 for 'a'"),
        (b"a: &a [*a]", "recursive aliases"),
    ],
)
def test_bad_configs_name_the_file_and_the_fault(content, message, tmp_path):
    (path := tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(ValueError, match=f"^config {re.escape(repr(str(path)))}.*{message}"):
        read_config(path)


def test_stray_bytes_in_comments_do_not_stop_a_config(tmp_path):
    (path := tmp_path / "a.yaml").write_bytes("# “Å b: 2”\n".encode() + b"a: 1  # caf\xe9\n")
    with pytest.warns(UserWarning, match="read as Latin-1"):
        assert read_config(path) == {"a": 1}


def test_an_alias_bomb_is_refused(tmp_path):
    levels = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    (path := tmp_path / "a.yaml").write_text("\n".join(["a0: &a0 [1]", *levels]))
    with pytest.raises(ValueError, match="expansion exceeds"):
        read_config(path)


def test_a_missing_file():
    with pytest.raises(FileNotFoundError, match=r"cannot read config 'no\.yaml': No such file"):
        read_config("no.yaml")
