import io
import json
import tracemalloc

import pytest

from firstcause.api.importers.records import CountedBytes, Value, values_in

RECORDS = [{"text": "é\u2028日本", "rows": [{"n": 2**70}, [1]]}, {"n": 2}, [3]]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(content):
    """Each value, or the position of each fault."""
    stream = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return [
        found.value if isinstance(found, Value) else found.position
        for found in values_in(CountedBytes(stream))
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        LINES,
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        "\n" + LINES.replace("\n", "  \n\n  "),
        LINES.replace("\n", "\n\ufeff"),
        LINES.replace("\n", ""),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        "\n".join(json.dumps(record, indent=0) for record in RECORDS),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text, encoding):
    assert read(text.encode(encoding)) == RECORDS


def test_an_array_keeps_what_python_and_javascript_write_beyond_strict_json():
    [[infinite, half_an_emoji, large]] = read('[\n  Infinity,\n  "\\ud83d",\n  18446744073709551616\n]')
    assert (infinite, half_an_emoji, large) == (float("inf"), "\ud83d", 2**64)


def test_a_line_cut_at_any_point_breaks_only_itself():
    line = json.dumps({"messages": [{"role": "user", "n": [1, True]}, {"a": {}}]})
    for end in range(1, len(line)):
        cut = line[:end]
        first, second, third, fourth, fifth = read(f'{cut}\n{{"n": 1}}\n{cut}\n[2]\n{cut}')
        assert (second, fourth) == ({"n": 1}, [2]), cut
        assert [fault.split(",")[0] for fault in (first, third, fifth)] == ["line 1", "line 3", "line 5"]


def test_a_broken_document_is_one_fault_and_none_of_its_parts_is_read():
    text = json.dumps([{"a": [1]}, {"b": [2]}], indent=2)
    assert read(text.replace("},", "}")) == ["line 7, column 3"]
    assert read(text[:-1]) == ["line 11, column 4"]
    assert read('[\n{"a": 1},\n{"b": 2}\n') == ["line 3, column 9"]


def test_a_stretch_of_other_text_is_one_fault():
    assert read("id,name\n1,a\n2,b\n{}\noops") == ["lines 1-3", {}, "line 5"]


@pytest.mark.parametrize("bad", ['{"a": "é"}'.encode("cp1252"), b"[" * 100_000, b"[" + b"1" * 5000 + b"]"])
def test_a_line_that_cannot_be_read_does_not_stop_the_next(bad):
    assert read(b"[1]\n" + bad + b"\n[3]") == [[1], "line 2", [3]]


def test_utf16_that_is_cut_within_a_character_is_a_fault():
    assert read("[1]\n[2]\n".encode("utf-16")[:-1])[-1].startswith("near byte")


def test_json_lines_are_not_held_in_memory_even_after_a_cut_line():
    line = json.dumps({"text": "x" * 1000}).encode() + b"\n"
    source = CountedBytes(io.BytesIO(b'{"cut": [\n' + line * 5000))
    tracemalloc.start()
    try:
        assert sum(isinstance(found, Value) for found in values_in(source)) == 5000
        assert tracemalloc.get_traced_memory()[1] < len(line) * 500
    finally:
        tracemalloc.stop()
