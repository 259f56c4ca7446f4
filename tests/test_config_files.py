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


def test_stray_bytes_are_read_as_windows_1252_with_a_warning(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("naïve\n".encode() + "“café”".encode("cp1252"))
    with pytest.warns(UserWarning, match="a.txt' is not UTF-8 at line 2"):
        assert read_text(path, "text") == "naïve\n“café”"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", {}),
        ("a:\xa0\n\xa0 b:\xa0x\xa0y", {"a": {"b": "x\xa0y"}}),
        (r'{"out": "\ud83d\ude00\\\""}', {"out": '\U0001f600\\"'}),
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
        ("a: 1".encode("utf-16")[:-1], "is damaged UTF-16"),
    ],
)
def test_bad_configs_name_the_file_and_the_fault(content, message, tmp_path):
    (path := tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(ValueError, match=f"^config {re.escape(repr(str(path)))}.*{message}"):
        read_config(path)


def test_a_missing_file():
    with pytest.raises(FileNotFoundError, match=r"cannot read config 'no\.yaml': No such file"):
        read_config("no.yaml")
