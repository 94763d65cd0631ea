"""Media from browsers, data sets and rarer tools gives the prompt of its ordinary form."""

import base64
import io
import struct
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
import torch

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs.audio.reading import Losses, read_audio
from qwen25_omni_neuron.inputs.image.reading import read_image
from qwen25_omni_neuron.inputs.messages.parsing import parse_part
from qwen25_omni_neuron.inputs.sources.opening import open_file
from support.builds import user
from support.files import encoded_bytes, image_bytes, item, pcm_bytes, refusal
from support.media import picture, sound


@pytest.fixture(scope="module")
def builder(standin_folder, make_builder):
    return make_builder(standin_folder)


def text_of(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    "type", ["video/webm;codecs=vp8,opus", 'video/mp4; codecs="avc1.42E01E, mp4a.40.2"', "a/b;codecs=c,d;e=f"]
)
def test_commas_in_a_data_urls_media_type(type):
    assert open_file(item("video", f"data:{type};base64,{text_of(b'a film')}")).read() == b"a film"
    assert open_file(item("video", "data:a/b,c;base64,d")).read() == b"c;base64,d"


def test_vllms_list_of_frames(builder):
    frames = [image_bytes(picture(seed=seed), "JPEG") for seed in range(4)]
    url = "data:video/jpeg;base64," + ",".join(map(text_of, frames))
    sent, listed = (builder.build(user({"video_url": each})) for each in ({"url": url}, frames))
    assert torch.equal(sent.spans[0].media.patches, listed.spans[0].media.patches)
    with pytest.raises(InputError, match="10,004 frames"):
        parse_part({"video": url + "," * 10_000}, "here")


@pytest.mark.parametrize("use_sound", [False, True])
@pytest.mark.parametrize(("format", "codec"), [("webm", "libopus"), ("mp4", "aac")])
def test_a_video_of_sound_alone_is_heard(builder, format, codec, use_sound):
    data = encoded_bytes(sound(2, 48000), 48000, format, codec)
    messages = user({"video": data, "video_end": 1}, {"image": picture()})
    prompt = builder.build(messages, use_audio_in_video=use_sound)
    expected = builder.build(user({"audio": data, "audio_end": 1}, {"image": picture()}))
    assert torch.equal(prompt.token_ids, expected.token_ids)
    assert torch.equal(prompt.positions, expected.positions)
    assert (prompt.spans[0].media.features - expected.spans[0].media.features).abs().mean() < 0.01
    assert len(prompt.warnings) == 1 and "heard as audio" in prompt.warnings[0]
    assert builder.count(messages).items[0].modality == "audio"


def test_a_track_with_no_decoder_is_passed_over():
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        streams = [container.add_stream(codec, rate=16000, layout="mono") for codec in ("alac", "aac")]
        for seed, stream in enumerate(streams):
            frame = av.AudioFrame.from_ndarray(sound(seed=seed)[None], "fltp", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            container.mux(stream.encode(frame) + stream.encode())
    samples = read_audio(item("audio", file.getvalue().replace(b"alac", b"zzzz")))
    assert np.corrcoef(samples[:16000], sound(seed=1))[0, 1] > 0.99


@pytest.mark.parametrize(
    "subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
)
def test_a_big_endian_wav(subtype):
    def wav(endian):
        stereo = np.stack([sound(4, seed=seed) for seed in range(2)], 1)
        soundfile.write(file := io.BytesIO(), stereo, 22050, subtype, endian, "WAV")
        return item("audio", file.getvalue())

    assert np.array_equal(read_audio(wav("BIG")), read_audio(wav("LITTLE")))


@pytest.mark.parametrize(
    ("tag", "extension"), [(1, "0000"), (0xFFFE, "0016 0010 00000004 00000001 0000 0010 800000aa00389b71")]
)
def test_a_big_endian_wav_with_a_long_header(tag, extension):
    samples = (sound() * 2**15).astype(">i2")
    form = struct.pack(">HHIIHH", tag, 1, 16000, 32000, 2, 16) + bytes.fromhex(extension)
    body = b"WAVEfmt " + struct.pack(">I", len(form)) + form + b"data" + struct.pack(">I", samples.nbytes)
    data = b"RIFX" + struct.pack(">I", len(body) + samples.nbytes) + body + samples.tobytes()
    assert np.array_equal(read_audio(item("audio", data)), samples / 2**15)
    read_audio(item("audio", data[:9000]), losses := Losses())
    assert "its end is lost" in losses.damage[0]
    assert "cannot be decoded" in refusal(read_audio, item("audio", data[:30]))


def test_a_twelve_bit_tiff():
    tags = {256: 4, 257: 1, 258: 12, 259: 1, 262: 1, 273: 122, 277: 1, 278: 1, 279: 6}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    data = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + bytes.fromhex("000400800fff")
    assert np.asarray(read_image(item("image", data)))[0, :, 0].tolist() == [0, 64, 128, 255]


def test_a_data_sets_row_as_it_comes(tmp_path):
    stereo = np.stack([sound(1, 8000, seed) for seed in range(2)])
    (path := tmp_path / "a.wav").write_bytes(data := pcm_bytes(stereo.T, 8000))
    decoder = SimpleNamespace(
        get_all_samples=lambda: SimpleNamespace(data=torch.tensor(stereo), sample_rate=8000)
    )
    for row in (decoder, {"bytes": data, "path": "gone.wav"}, {"bytes": None, "path": str(path)}):
        assert np.array_equal(read_audio(parse_part({"audio": row}, "here")), read_audio(item("audio", data)))
    row = {"bytes": image_bytes(picture()), "path": None}
    assert read_image(parse_part({"image": row}, "here")).tobytes() == picture().tobytes()


def test_audio_from_a_data_set():
    clip = sound(1, 8000)
    expected = read_audio(item("audio", clip, sample_rate=8000))
    for array in (clip, clip.tolist()):
        part = {"audio": {"path": "gone.wav", "array": array, "sampling_rate": 8000}}
        assert np.array_equal(read_audio(parse_part(part, "here")), expected)
    for part, words in [
        ({"audio": {"array": [0, [1]]}}, "list of numbers"),
        ({"audio": {"array": clip, "sampling_rate": 8000}, "sample_rate": 8000}, "both"),
    ]:
        with pytest.raises(InputError, match=words):
            parse_part(part, "here")
