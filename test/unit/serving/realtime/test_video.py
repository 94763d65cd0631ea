"""A camera's frames: what the model sees of them, and what the client is told."""

import io
import time
from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from websockets.exceptions import ConnectionClosed

from qwen25_omni_neuron.inputs.prompt.live import Frame
from support.builds import user
from support.filming import as_file, film, held_ids, image_part, scene, show, steady_sound
from support.media import picture
from support.realtime import (
    DETECT_ONLY,
    PUSH_TO_TALK,
    RATE,
    TEXT,
    b64,
    of_type,
    realtime_call,
    silence,
    spoken,
    text_of,
)
from support.spying import live_instances, wait_until

SCENES = [scene(seed) for seed in range(24)]
QUESTION = "And what about tomorrow?"
SMALL_PIXELS = 12 * 28 * 28


def prompt_of(server, messages):
    return server.service.omni.engine.model.prompts.build(messages)


def kinds(messages):
    return [kind for message in messages for part in message["content"] for kind in part if kind != "type"]


def video_of(messages):
    return messages[-1]["content"][0]["video"].extent


@pytest.mark.parametrize("fps, count, pixels", [(2, 4, None), (2, 14, SMALL_PIXELS), (1, 6, SMALL_PIXELS)])
def test_a_turn_with_frames_is_the_same_clip_as_a_file(server, seen, configure, fps, count, pixels):
    configure(max_pixels=pixels)
    images, samples = SCENES[:count], steady_sound(count / fps)
    with realtime_call(server, **TEXT) as call:
        film(call, samples, images, fps=fps)
        call.commit()
        text = text_of(call.respond())
        assert held_ids(call)[:count] == [f"f{index}" for index in range(count)]
    file = as_file(images, samples, fps)
    messages = user({"video": file} | ({"max_pixels": pixels} if pixels else {}))
    live, whole = prompt_of(server, seen[0]), prompt_of(server, messages)
    assert live.token_ids.equal(whole.token_ids) and live.positions.equal(whole.positions)
    (*pairs, live_sound), (video, sound) = live.spans, whole.spans
    assert torch.cat([each.media.patches for each in pairs]).equal(video.media.patches)
    assert torch.cat([each.rows for each in pairs]).equal(video.rows)
    assert live_sound.media.features.equal(sound.media.features)
    with server.client() as client:
        url = {"url": f"data:video/x-matroska;base64,{b64(file)}"}
        chat = client.chat.completions.create(
            model="omni", messages=user({"type": "video_url", "video_url": url}), max_tokens=5
        )
    assert text == chat.choices[0].message.content


def test_a_lone_picture_and_photos_stay_pictures(server, seen):
    with realtime_call(server, **TEXT) as call:
        film(call, steady_sound(1), SCENES[:1])
        call.commit()
        call.respond()
        for index in range(3):  # together, with no sound between them
            show(call, SCENES[1 + index], f"photo{index}")
        call.sync()
        call.commit(steady_sound(1))
        call.respond()
        assert not of_type(call.log, "conversation.item.deleted")
    assert kinds(seen[1]) == ["image", "audio", "text", "image", "image", "image", "audio"]


def test_pictures_with_words_or_of_other_sizes_are_no_video(server, seen):
    with realtime_call(server, **TEXT) as call:
        for index in range(3):
            part = image_part(picture(seed=index))
            call.add({"role": "user", "content": [part, {"type": "input_text", "text": "One"}]})
            call.play(silence(0.5))
        film(call, silence(1.5), [picture(112, 56 + 28 * index) for index in range(3)])
        call.commit()
        call.respond()
    assert kinds(seen[0]) == ["image", "text"] * 3 + ["image"] * 3 + ["audio"]


def test_a_still_scene_costs_one_picture_however_many_turns_it_lasts(server, seen):
    noise = np.random.default_rng(0).normal(0, 6, (12, 252, 336, 3))
    noisy = [Image.fromarray((np.asarray(SCENES[0]) + each).clip(0, 255).astype("u1")) for each in noise]
    with realtime_call(server, **TEXT) as call:
        for prefix, images in (("a", noisy[:6]), ("b", noisy[6:])):
            film(call, steady_sound(3), images, prefix)
            call.commit()
            call.respond()
        assert frames_held(call) == ["a0"]
    assert kinds(seen[1]) == ["image", "audio", "text", "audio"]


def test_frames_keep_their_time_where_nothing_moved_between_them(server, seen, configure):
    configure(max_pixels=SMALL_PIXELS)
    with realtime_call(server, **TEXT) as call:
        film(call, steady_sound(7.5), [SCENES[0], *[SCENES[1]] * 12, *SCENES[2:4]])
        call.commit()
        call.respond()
    assert video_of(seen[0]).pair_seconds == (0, 6.5)
    first, late, sound = prompt_of(server, seen[0]).spans
    assert first.rows[-1] + 1 == sound.rows[0]
    assert late.rows.tolist() == list(
        range(sound.rows[149] + 1, sound.rows[150])
    )  # whole, after 6 s of sound


def test_one_changed_digit_on_a_screen_is_a_new_frame(server):
    def screen(text):
        ImageDraw.Draw(image := Image.new("RGB", (1920, 1080), "white")).text(
            (403, 301), text, "black", font_size=14
        )
        image.save(file := io.BytesIO(), "jpeg", quality=80)
        part = {"type": "image", "image": file.getvalue(), "max_pixels": SMALL_PIXELS}
        return server.service.omni.engine.model.prompts.read_still(part, SMALL_PIXELS, None).frame

    screens = [screen(f"Total: 1{digit}0") for digit in (*range(10), 0)]
    alike = [
        (one, other) for one, other in combinations(range(11), 2) if screens[one].looks_like(screens[other])
    ]
    assert alike == [(0, 10)]


def test_between_turns_only_the_newest_frame_is_kept_and_the_client_is_told(server, seen):
    with realtime_call(server, output_modalities=["text"]) as call:
        film(call, silence(5), SCENES[:10])
        assert held_ids(call) == ["f9"]
        (warning,) = (
            text for each in of_type(call.log, "conversation.item.done") for text in each.get("warnings", ())
        )
        call.write("What is this?")
        call.respond()
        film(call, silence(2), SCENES[10:14], "g")
        assert frames_held(call) == ["f9", "g3"]
    assert "only the newest is kept" in warning and kinds(seen[0]) == ["image", "text"]


def test_frames_in_the_last_pause_leave_the_early_reply_alone(server, seen):
    speech = np.concatenate([silence(2), spoken(QUESTION)])
    with realtime_call(server, output_modalities=["text"]) as call:
        film(call, speech, SCENES)
        call.play(silence(0.25))
        wait_until(lambda: seen)
        show(call, SCENES[-1], "late")
        call.play(silence(0.5))
        call.until("response.done")
        frames = held_ids(call)[:-2]
        assert len(seen) == 1 and kinds(seen[0]) == ["video"]
        assert frames == [f"f{index}" for index in range(4, -(-len(speech) * 2 // RATE))]
        before = call.log[-2]["response"]["usage"]["input_tokens"]
        assert call.respond()[-1]["response"]["usage"]["input_token_details"]["cached_tokens"] >= before


def test_past_its_budget_a_turn_has_fewer_frames_a_second(server, seen, configure):
    configure(max_pixels=48 * 28 * 28)  # so 8 pairs
    with realtime_call(server, **TEXT) as call:
        film(call, steady_sound(12), SCENES)
        (warning,) = call.commit()["warnings"]
        call.respond()
        assert len(held_ids(call)) == 2 * 8 + 2
    assert video_of(seen[0]).pair_seconds == (0, 2, 4, 6, 8, 9, 10, 11)
    assert "fewer frames a second" in warning


def test_beside_long_instructions_a_turn_gives_up_frames_before_sound(server, seen):
    with realtime_call(server, instructions="~" * 480, **TEXT) as call:
        film(call, steady_sound(2), SCENES[:4])
        (warning,) = call.commit()["warnings"]
        call.respond()
    assert (video_of(seen[0]).grid[0], video_of(seen[0]).sound_tokens) == (1, 50)
    assert "fewer frames" in warning


def test_old_turns_give_up_their_frames_before_their_words(server, seen):
    with realtime_call(server, **TEXT) as call:
        for number in range(3):
            film(call, steady_sound(2), SCENES[4 * number :][:4], f"turn{number}_")
            call.commit()
            call.respond()
        frames = [each for each in held_ids(call) if each.startswith("turn")]
        assert len(held_ids(call)) == len(frames) + 6
    assert kinds(seen[1]) == ["video", "text", "video"]
    assert kinds(seen[2]) == ["audio", "text", "audio", "text", "video"]
    assert frames == [f"turn2_{index}" for index in range(4)]


def test_a_client_can_delete_a_frame_and_a_turn_takes_its_frames_with_it(server, seen):
    with realtime_call(server, **TEXT) as call:
        film(call, steady_sound(2), SCENES[:4])
        turn = call.commit()["item"]["id"]
        for name in ("f2", "f3"):
            call.send("conversation.item.delete", item_id=name)
        reply = call.respond()[-1]["response"]["output"][0]["id"]
        call.send("conversation.item.delete", item_id=turn)
        assert held_ids(call) == [reply]
    assert video_of(seen[0]).pair_seconds == (0,)


def test_the_newest_still_gives_way_to_a_question_that_needs_its_room(server, seen):
    with realtime_call(server, output_modalities=["text"]) as call:
        film(call, silence(2), SCENES[:4])
        call.write("~" * 680)
        call.respond()
        assert not [each for each in held_ids(call) if each.startswith("f")]
    assert kinds(seen[0]) == ["text"]


STEPS = st.lists(
    st.sampled_from(
        ["frame"] * 6 + ["repeat", "photo", "silence", "speech", "text", "commit", "clear", "delete"]
    ),
    max_size=30,
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([PUSH_TO_TALK, DETECT_ONLY]), STEPS)
def test_the_model_sees_exactly_the_pictures_that_the_client_is_left_with(
    server, seen, configure, audio, steps
):
    configure(max_pixels=96 * 28 * 28)
    with realtime_call(server, output_modalities=["text"], audio=audio, max_output_tokens=1) as call:
        for index, step in enumerate(steps):
            if step in ("frame", "repeat", "photo"):
                image = {"frame": scene(1 + index), "repeat": scene(0), "photo": picture(56, 84, index)}[step]
                show(call, image, f"f{index}")
            elif step == "text":
                call.write("Hi")
            elif step == "commit":
                call.commit(steady_sound(0.2))
            elif step == "clear":
                call.send("input_audio_buffer.clear")
            elif step == "delete" and (held := held_ids(call)):
                call.send("conversation.item.delete", item_id=held[index % len(held)])
            call.play(spoken(QUESTION) if step == "speech" else silence(0.3), piece=10**6)
            call.sync()
        call.commit(steady_sound(0.2))
        call.respond()
        held = [each for each in held_ids(call) if each.startswith("f")]
    parts = [part for message in seen[-1] for part in message["content"]]
    pairs = [pair for part in parts if "video" in part for pair in part["video"].measured.pairs]
    frames = {frame for pair in pairs for frame in (pair.func.__self__, *pair.args)}
    assert len(frames) + sum("image" in part for part in parts) == len(held)


def frames_held(call):
    return [each for each in held_ids(call) if not each.startswith("item")]


def test_a_fast_camera_is_thinned_and_pushes_out_no_words(server):
    with realtime_call(server, output_modalities=["text"]) as call:
        words = call.write("Remember this")["id"]
        film(call, silence(2.4), SCENES, fps=10)
        assert held_ids(call) == [words, "f21", "f23"]  # a turn that began now would begin with f21


def test_a_push_to_talk_video_begins_with_the_frame_at_the_press(server):
    with realtime_call(server, **TEXT) as call:
        film(call, steady_sound(2), SCENES[:4])
        call.send("conversation.item.delete", item_id=call.commit()["item"]["id"])
        for index in range(4, 8):
            show(call, SCENES[index], f"idle{index}")
        assert frames_held(call) == ["idle7"]
        film(call, steady_sound(1), SCENES[8:10], "g")
        call.commit()
        assert frames_held(call) == ["g0", "g1"]


def test_screenshots_of_one_size_are_no_camera_turn_by_turn_or_together(server, configure):
    configure(max_pixels=SMALL_PIXELS)
    with realtime_call(server, **TEXT) as call:
        for number, count in enumerate((1, 1, 1, 3)):
            for index in range(count):
                show(call, SCENES[3 * number + index], f"shot{number}_{index}")
            call.sync()
            assert "warnings" not in call.commit(steady_sound(1))
        for index in range(2):
            show(call, SCENES[14 + index], f"together{index}")
        call.play(silence(0.5))
        film(call, steady_sound(2), SCENES[20:])  # and then a camera of the same size
        call.commit()
        assert len(frames_held(call)) == 6 + 2 + 4


def test_a_turn_tells_of_two_pictures_that_became_a_video_and_of_a_change_of_size(server):
    with realtime_call(server, **TEXT) as call:
        film(call, steady_sound(1), SCENES[:2])
        assert "become its video" in call.commit()["warnings"][0]
        reference = {"conversation": "none", "input": [{"type": "item_reference", "id": "f0"}]}
        assert "frame of a turn's video" in call.refusal("response.create", response=reference)["message"]
        film(
            call,
            steady_sound(4),
            [*SCENES[2:6], *(each.rotate(90, expand=True) for each in SCENES[6:10])],
            "g",
        )
        (warning,) = call.commit()["warnings"]
        assert frames_held(call)[-5:] == ["f1", "g4", "g5", "g6", "g7"] and "changed their size" in warning


def test_high_detail_gives_a_frame_its_size_in_a_file(server, seen, configure):
    configure(max_pixels=10**6)
    with realtime_call(server, **TEXT) as call:
        for index in range(2):
            show(call, picture(560, 280, index), f"f{index}", detail="high")
            call.play(silence(0.5))
        call.commit()
        call.respond()
    assert video_of(seen[0]).grid == (1, 10, 20)


def test_a_camera_in_an_empty_room_does_not_keep_the_call(server, configure):
    with realtime_call(server) as call:
        film(call, silence(2), SCENES[:4])
        configure(idle_seconds=0.6)
        for index in range(1200):
            with suppress(ConnectionClosed):
                show(call, SCENES[index % 24], f"g{index}")
            while (event := call.receive())["type"] not in ("error", "conversation.item.done"):
                pass
            if event["type"] == "error":
                break
            time.sleep(0.05)
    assert event["error"]["code"] == "session_idle"


@pytest.mark.slow
def test_a_call_of_ten_minutes_keeps_its_newest_words_in_flat_memory(server):
    exchange = np.concatenate([silence(8), spoken(QUESTION), silence(20)])[: 20 * RATE]
    alive = []
    with realtime_call(server, output_modalities=["text"]) as call:
        for number in range(30):
            film(call, exchange, [SCENES[index % 23] for index in range(40)], f"turn{number}_")
            while len(of_type(call.log, "response.done")) <= number:
                call.receive()
            alive += [live_instances(Frame)] if number % 5 == 4 else []
            assert len(held_ids(call)) < 40
        done = of_type(call.log, "response.done")
    assert [each["response"]["status"] for each in done] == ["incomplete"] * 30
    assert 0 < max(alive) < 16
