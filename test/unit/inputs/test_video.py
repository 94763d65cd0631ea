"""Video files as people have them, and their fit into the context."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.inputs import limits
from qwen25_omni_neuron.inputs.messages.parsing import MediaItem
from qwen25_omni_neuron.inputs.video import packets
from qwen25_omni_neuron.inputs.video import reading as video
from qwen25_omni_neuron.inputs.video.reading import open_video
from qwen25_omni_neuron.inputs.video.sampling import sample
from support.media import measure, picture, write_video
from support.videos import number_of, numbered, trim, write_frames, write_numbered


@pytest.fixture(scope="module")
def two_minutes(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", 120, 2, 320, 180, sound_seconds=120)


def clip(source, **options):
    return MediaItem("video", source, options, "here")


def seen(path, **options):
    """The numbers on the frames that the model would get, and their rate."""
    item = clip(path, **options)
    opened = open_video(item)
    frames, sampled_fps = sample(item, opened)
    return [number_of(frame) for frame in opened.read(frames)], pytest.approx(sampled_fps)


def spread(first, last, count):
    return torch.linspace(first, last, count).round().long().tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"g": "7"}),
        ("open.mp4", {"x264-params": "keyint=8:open-gop=1:scenecut=0:b-adapt=0"}),
        ("refresh.mp4", {"x264-params": "keyint=8:intra-refresh=1"}),
        ("pieces.mp4", {"g": "7", "muxing": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.mov", {"codec": "libx265", "x265-params": "keyint=8:log-level=none"}),
        ("a.mkv", {"g": "7"}),
        ("a.webm", {"codec": "libvpx-vp9", "g": "7"}),
        ("live.webm", {"codec": "libvpx", "muxing": {"live": "1"}}),
        ("a.avi", {}),
        ("a.ts", {}),
    ],
)
def test_every_container_gives_the_same_frames(tmp_path, name, options):
    path = write_numbered(tmp_path / name, 61, **options)
    assert seen(path) == (spread(0, 60, 12), 12 / 6.1)
    assert seen(path, nframes=4, video_start=2.25, video_end=5) == (spread(23, 50, 4), 4 / 2.8)
    assert not open_video(clip(path)).warnings


@pytest.mark.parametrize(("count", "frames"), [(1, [0, 0]), (2, [0, 1]), (3, [0, 2]), (5, [0, 1, 3, 4])])
def test_very_few_frames(tmp_path, count, frames):
    assert seen(write_numbered(tmp_path / "a.mp4", count)) == (frames, len(frames) / count * 10)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_is_sampled_by_time(tmp_path, name):
    ticks = [*range(20), 55, *range(90, 100)]
    sparse = write_frames(tmp_path / name, map(numbered, ticks), ticks=ticks, bf="0")
    held = [max(tick for tick in ticks if tick <= now) for now in range(100)]
    frames, _ = seen(write_frames(tmp_path / "steady.mp4", map(numbered, held)))
    assert seen(sparse) == (frames, 2) and frames.count(55) == 7


def test_a_trimmed_clip_hides_its_first_packets(tmp_path):
    path = trim(write_numbered(tmp_path / "a.mp4", 45), tmp_path / "b.mp4", 1.5)
    assert seen(path) == (spread(15, 44, 6), 2)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_phone_video_is_turned_upright(tmp_path, degrees, mirrored):
    def turn(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    plain, turned = (
        open_video(clip(write_frames(tmp_path / name, [picture()], prepare=prepare)))
        for name, prepare in [("a.mp4", None), ("b.mp4", turn)]
    )
    expected = next(plain.read([0])).rot90(degrees // 90, (1, 2))
    assert torch.equal(next(turned.read([0])), expected.flip(2) if mirrored else expected)
    assert turned.size == expected.shape[1:]


def test_wide_pixels_are_stretched(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert open_video(clip(write_numbered(tmp_path / "a.mp4", 2, prepare=widen))).size == (64, 192)


@pytest.mark.parametrize(("name", "muxing"), [("a.mkv", None), ("a.mp4", {"movflags": "faststart"})])
def test_a_half_copied_file_says_so(reader, tmp_path, name, muxing):
    path = write_frames(tmp_path / name, (picture(seed=n) for n in range(60)), muxing=muxing)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    measured = measure(reader, clip(path))
    assert "its header says 6.0 s" in measured.warnings[0]
    assert measured.makers["video"]().grid[0] == measured.extent.grid[0] < 6


def test_only_the_packets_that_are_needed_are_decoded(tmp_path, monkeypatch):
    decoded = []

    def spy(*arguments):
        for frame in packets.decode_needed(*arguments):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(video, "decode_needed", spy)
    monkeypatch.delattr(video, "_decoded_timeline")
    monkeypatch.delattr(video, "_in_order")
    assert seen(write_numbered(tmp_path / "a.mp4", 400, g="10"), nframes=4)[0] == spread(0, 399, 4)
    assert 4 <= len(decoded) <= 40


def test_limits(reader, tmp_path, monkeypatch):
    days = write_frames(tmp_path / "a.mkv", [picture()] * 2, ticks=[0, 10**6])
    for item in (clip(days), clip([picture()], sample_fps=1e-9)):
        with pytest.raises(InputError, match="longer than the limit"):
            measure(reader, item)
    with pytest.raises(InputError, match="10,001 frames"):
        measure(reader, clip(["unread"] * 10_001))
    monkeypatch.setattr(limits, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="112 x 84"):
        measure(reader, clip(write_frames(tmp_path / "b.mp4", [picture()])))


def test_arrays_and_tensors_are_lists_of_frames(reader):
    images = [picture(), Image.new("RGB", (112, 84), (1, 1, 1)), picture(seed=1)]
    array = np.stack(images)
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2)
    expected, *others = (
        measure(reader, clip(each)).makers["video"]().patches
        for each in (images, array, array / 255, tensor, tensor.float())
    )
    assert all(torch.equal(each, expected) for each in others)
    for bad in (array[0], array[:0], array / 255 - 0.5, array * np.nan):
        with pytest.raises(InputError, match="video at here"):
            measure(reader, clip(bad))


def test_a_silent_video_beside_one_with_sound(reader, tmp_path):
    items = [clip(write_video(tmp_path / f"{n}.mp4", sound_seconds=n)) for n in (0, 2)]
    silent, loud = reader.measure_all(items, True, 8000)
    assert list(silent.makers) == ["video"] and not silent.extent.interleaved
    assert list(loud.makers) == ["video", "audio"] and loud.extent.interleaved


def test_two_minutes_with_sound_at_the_users_sampling(reader, two_minutes):
    item = clip(two_minutes, max_frames=80, max_pixels=50176)
    (measured,) = reader.measure_all([item], True, 100)
    assert measured.extent.grid == (40, 6, 10) and measured.extent.seconds_per_pair == pytest.approx(3)
    assert 5400 <= measured.extent.tokens < 5410 and not measured.warnings


@pytest.mark.parametrize("room", [200, 1000, 7000, 16000])
def test_the_default_sampling_fits_and_says_how(reader, two_minutes, room):
    image = MediaItem("image", picture(), {}, "there")
    *videos, still = reader.measure_all([clip(two_minutes), clip(two_minutes), image], False, room)
    assert room / 2 < sum(each.extent.tokens for each in (*videos, still)) <= room
    pairs, rows, columns = videos[0].extent.grid
    assert f"as {2 * pairs} frames of {28 * columns}x{28 * rows}" in videos[0].warnings[0]
    assert pairs * videos[0].extent.seconds_per_pair == pytest.approx(120) and not still.warnings


def test_fitting_is_stable_and_keeps_what_the_user_set(reader, two_minutes):
    def fit(room, **options):
        return reader.measure_all([clip(two_minutes, **options)], False, room)[0]

    assert fit(7000).extent == fit(6500).extent
    assert fit(10**5).extent == measure(reader, clip(two_minutes)).extent
    assert not any("To fit" in warning for warning in fit(10**5).warnings)
    assert fit(3000, resized_height=280, resized_width=560).extent.grid == (12, 10, 20)
    small = fit(300)
    assert len(small.makers["video"]().patches) == 4 * small.extent.tokens


def test_a_songs_cover_is_no_video(tmp_path):
    with av.open(str(tmp_path / "a.mp3"), "w") as container:
        sound = container.add_stream("mp3", rate=16000, layout="mono")
        cover = container.add_stream("png", width=112, height=84, pix_fmt="rgb24")
        container.mux(cover.encode(av.VideoFrame.from_image(picture())) + cover.encode())
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), "fltp", "mono")
        frame.sample_rate = 16000
        container.mux(sound.encode(frame) + sound.encode())
    assert open_video(clip(tmp_path / "a.mp3")) is None
