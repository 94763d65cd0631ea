"""The main job on media files, through the HLO that Neuron would be given, against transformers."""

import pytest

from qwen25_omni_neuron import Omni, compile_model
from qwen25_omni_neuron.components.settings import COMPONENTS
from qwen25_omni_neuron.diagnostics.verify import verify_model
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.progress import Progress
from support.builds import user
from support.hlo_replicas import hlo_for_neuron
from support.measures import snr_db
from support.media import write_mp3, write_picture, write_video

# No cache length is a multiple of 128, so each is rounded up.
CONTEXT, TALKER_CONTEXT = 1000, 1000 + 4098
BUILD = {
    "backend": "neuron",
    "max_model_len": CONTEXT,
    "max_num_seqs": 2,
    "kv_cache_tokens": CONTEXT,
    "progress": False,
    "buckets": {
        "thinker_prefill": [(64, 100), (128, CONTEXT)],
        "thinker_decode": [(2, CONTEXT)],
        "talker_prefill": [(128, TALKER_CONTEXT)],
        "talker_decode": [(1, CONTEXT), (2, TALKER_CONTEXT)],
        "talker_steps": [(2, CONTEXT)],
        "vision": [1536],
        "audio": [2],
        "dit": [4],
        "dit_steps": [(2, 3)],
    },
}


@pytest.fixture(scope="module")
def backend():
    with hlo_for_neuron() as backend:
        yield backend


def test_a_jpeg_an_mp3_and_an_mp4_give_the_references_text_codes_and_waveform(
    backend, standin, reference, tmp_path
):
    messages = user(
        {"type": "image", "image": str(write_picture(tmp_path / "photo.jpg", 196, 140))},
        {"type": "audio", "audio": str(write_mp3(tmp_path / "question.mp3", 4.53))},
        {"type": "video", "video": str(write_video(tmp_path / "clip.mp4", 3.0, sound_seconds=2.2))},
        "What is all this?",
    )
    options = {
        "voice": "Ethan",
        "seed": 3,
        "use_audio_in_video": True,
        "max_new_tokens": 8,
        "max_speech_tokens": 54,  # four DiT blocks and a partial one
    }
    folder = compile_model(standin, tmp_path / "compiled", **BUILD, dtype="float32")
    with Omni.load(folder, progress=False) as omni:
        reply = omni.generate(messages, speech_temperature=0, **options)
    assert all(backend.graphs[name].called for name in COMPONENTS)
    assert f"steps_2x{CONTEXT}" in backend.graphs["talker"].called

    expected = reference.speak(messages, **options)
    assert reply.token_ids == expected.token_ids
    assert reply.text == reference.processor.decode(expected.token_ids, skip_special_tokens=True)
    assert reply.codes == expected.codes
    print(f"SNR: {snr_db(reply.audio, expected.audio):.0f} dB")
    assert snr_db(reply.audio, expected.audio) >= 60


@pytest.mark.slow
def test_every_bfloat16_graph_is_within_the_limits_of_verify(backend, standin, tmp_path):
    folder = compile_model(standin, tmp_path, **BUILD, dtype="bfloat16", speech_dtype="bfloat16")
    report = verify_model(Model(folder, Progress(False)), Progress(False))
    assert {result.status for result in report.results} == {"passed"}, str(report)
    for graph in backend.graphs.values():
        assert graph.called == set(graph.spec.buckets)
