"""Text files are read exactly, in each encoding that editors, shells and spreadsheets write."""

import gzip
import io
import random
import sys
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslice_cli import CliError, files
from tests.support.commands import reslice

TRACE = "0,add,a\n0,add,b\n1200000,remove,a\n"
MANIFEST = "apiVersion: reslice.dev/v1alpha1\nkind: ElasticTrainingJob\nmetadata: {name: gpt}\n"
WITHOUT_MARK = [("", encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be")]
WITH_MARK = [("\ufeff", encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
BINARY = [random.Random(0).randbytes(500), gzip.compress("".join(f"{i},add,{i}\n" for i in range(99)).encode())]


def read(data, default_encoding="utf-8"):
    with mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(data))):
        return files.read_text("-", 1 << 20, default_encoding=default_encoding)


@st.composite
def texts(draw, words):
    text = draw(st.sampled_from([TRACE, MANIFEST, TRACE * 200]))
    position = draw(st.integers(1, len(text)))
    return text[:position] + draw(words) + text[position:]


@settings(max_examples=60)
@given(texts(st.text(st.characters(categories="LNPS"), min_size=1, max_size=8)), st.sampled_from(["utf-8", "cp1252"]))
def test_unicode_is_never_read_as_other_text(text, default_encoding):
    for mark, encoding in WITHOUT_MARK + WITH_MARK:
        assert read((mark + text).encode(encoding), default_encoding) == text, encoding


@given(texts(st.sampled_from(["é", "Zürich", "l’été", "1’200’000", "5 €", "São Paulo", "Straße", "“ñ”"])))
def test_a_trace_may_be_in_windows_1252(text):
    assert read(text.encode("cp1252"), "cp1252") == text


def test_an_accent_on_the_last_line_of_a_long_trace_is_read_exactly():
    text = TRACE * 8000 + "1300000,add,café\n"
    assert read(text.encode(), "cp1252") == read(text.encode("cp1252"), "cp1252") == text


def test_a_title_in_another_code_page_does_not_stop_a_trace_from_being_read():
    assert read(f"Zürich\n{TRACE}".encode("cp850"), "cp1252").endswith(f"rich\n{TRACE}")


@pytest.mark.parametrize(("mark", "encoding"), WITHOUT_MARK + WITH_MARK)
def test_dos_line_ends_and_a_final_ctrl_z_are_dropped(mark, encoding):
    assert read((mark + TRACE.replace("\n", "\r\n") + "\x1a").encode(encoding)) == TRACE


@pytest.mark.parametrize("default_encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("data", BINARY, ids=["random", "gzip"])
def test_binary_data_is_refused(data, default_encoding):
    with pytest.raises(CliError, match="<stdin> is not a text file"):
        read(data, default_encoding)


def test_binary_data_that_is_short_enough_to_pass_for_utf_16_is_refused_by_the_parsers():
    data = gzip.compress(TRACE.encode(), mtime=0)
    assert "this is not valid YAML" in reslice("validate", "-", stdin=data).err
    assert "A trace is a CSV file" in reslice("simulate", "--slices", 1, "--trace", "-", stdin=data).err
