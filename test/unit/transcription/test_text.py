import html
import io
import re

import av
import pytest
import webvtt
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qwen25_omni_neuron.transcription.joining import StreamJoiner, join
from qwen25_omni_neuron.transcription.pieces import Piece
from qwen25_omni_neuron.transcription.subtitles import Segment, as_srt, as_vtt

FORGERIES = ["\n\n", "\r", "\u2028", "2\n", "00:00:05,000 --> 00:00:06,000\n", "00:05.000 --> 00:06.000\n"]
TAGS = ["<b>", "<v Bob>", "&lt;i&gt;", "{\\an8}", "\\N", "\0", "NOTE ", "word ", "你好"]


def test_pieces_are_joined_as_their_script_is_written():
    assert join(["one ", "", "two", "你好", "世界"]) == "one two 你好世界"


@given(st.lists(st.lists(st.text("a 你\n", max_size=3), max_size=4), max_size=4), st.randoms())
def test_deltas_add_up_to_the_whole_in_whatever_order_the_pieces_run(texts, random):
    left, sent = {Piece(index, 1): list(deltas) for index, deltas in enumerate(texts)}, []
    joiner = StreamJoiner(list(left), sent.append)
    while left:
        if deltas := left[piece := random.choice(list(left))]:
            joiner.add(piece, deltas.pop(0))
        else:
            joiner.end(piece)
            del left[piece]
    assert "".join(sent) == join(map("".join, texts)) and all(sent)


def test_times_are_rounded_and_lines_are_short():
    segments = [Segment(59.9996, 3723.25, "duck " * 12), Segment(3724, 3725, "鸭" * 25)]
    lines = f"{'duck ' * 7}duck\n{'duck ' * 3}duck", f"{'鸭' * 21}\n{'鸭' * 4}"
    expected = "1\n00:01:00,000 --> 01:02:03,250\n{}\n\n2\n01:02:04,000 --> 01:02:05,000\n{}\n\n"
    assert as_srt(segments) == expected.format(*lines)


@pytest.mark.parametrize(
    "lines",
    [
        ["这个季度我们公司在华东地区的销售额是", "1234567元左右"],
        ["我们今天下午三点钟在港口的办公室见面然后用", "Kubernetes部署"],
        ["我们今天下午在港口见面然后一起去看新来的", "船。好不好"],
        ["今天下午我们一起去港口看看那些新来的大船吧", "and then we all go back to the hotel for", "dinner"],
        ["วันนี้เราจะไปที่ท่าเรือเพื่อดูเรือลำใหม่ที่เพิ่งมาถึงเมื่อเช้า", "นี้"],
        ["e\u0301" * 42, "e\u0301"],
        ["\uff1c" * 21, "\uff1c"],
    ],
    ids=range(7),
)
def test_lines_break_by_unicodes_rules(lines):
    text = (" " if "dinner" in lines else "").join(lines).replace("\uff1c", "<")
    assert as_srt([Segment(0, 1, text)]).strip().split("\n")[2:] == lines


@settings(max_examples=40)
@given(st.lists(st.sampled_from(FORGERIES + TAGS)).map("".join))
@example("".join(FORGERIES + TAGS))
def test_text_forges_no_cue_and_no_tag(text):
    segments = [Segment(1, 2, f"a{text}"), Segment(3, 4, "b")]
    first, _ = webvtt.from_string(as_vtt(segments))
    assert "".join(html.unescape(first.text).split()) == "".join(f"a{text}".replace("\0", "").split())
    for form, written in (("srt", as_srt(segments)), ("webvtt", as_vtt(segments))):
        with av.open(io.BytesIO(written.encode()), format=form) as container:
            packets = [packet for packet in container.demux() if packet.size]
            assert [packet.pts * packet.time_base for packet in packets] == pytest.approx([1, 3])
            assert not re.search(rb"[<>{}\\]" if form == "srt" else rb"[<>]", bytes(packets[0]))
