"""Device memory at the real sizes."""

from types import SimpleNamespace

import pytest

from qwen25_omni_neuron.compilation.memory import check_fits, device_memory, with_default_cache
from qwen25_omni_neuron.compilation.planning import settings_for_device
from qwen25_omni_neuron.components.settings import make_settings
from qwen25_omni_neuron.errors import InputError
from qwen25_omni_neuron.progress import Progress
from support.cuda_double import installed_gpu
from support.hlo_sizes import real_config

CONFIG = real_config("7b")


def settings(**changes):
    return make_settings(CONFIG, **{"backend": "neuron", "tensor_parallel_size": 4, **changes})


def test_a_core_holds_a_quarter_of_the_thinker_and_one_kv_head():
    thinker = device_memory(CONFIG, settings(max_num_seqs=4)).components["thinker"]
    matrices = 28 * 3584 * (2 * 3584 + 2 * 512 + 3 * 18944) + 3584 * 152064
    assert thinker.weights == pytest.approx(2 * matrices / 4, rel=1e-3)
    assert thinker.kv_cache == 28 * 2 * (4 * (8192 + 128) + 128) * 128 * 2


def test_sixteen_slots_fit_with_every_default_graph():
    wide = settings()
    assert (16, 12290) in wide.buckets.talker_steps
    assert device_memory(CONFIG, settings(max_num_seqs=4)).total < device_memory(CONFIG, wide).total < 24e9


@pytest.mark.parametrize(
    "changes", [{}, {"max_num_seqs": 4}, {"max_model_len": 32768}, {"components": "thinker"}]
)
def test_the_default_cache_fills_four_fifths_of_a_core_once_every_component_is_there(changes):
    chosen = with_default_cache(CONFIG, settings(**changes))
    assert chosen.kv_cache_tokens >= 200_000
    whole = settings(**changes | {"components": None, "kv_cache_tokens": chosen.kv_cache_tokens})
    assert 19.19e9 < device_memory(CONFIG, whole).total <= 19.2e9


def test_the_default_cache_gives_way_on_a_full_device_and_is_modest_on_the_host():
    crowded = with_default_cache(CONFIG, settings(max_model_len=32768, dtype="float32"))
    assert crowded.kv_cache_tokens == 4 * 32768
    assert 19.2e9 < device_memory(CONFIG, crowded).total <= 24e9
    for on_host in ({"backend": "cpu"}, {"place": {"thinker": "cpu"}}):
        assert with_default_cache(CONFIG, settings(**on_host)).kv_cache_tokens == 32768


def test_the_longest_context_fits():
    longest = settings(max_model_len=32768)
    check_fits(CONFIG, longest)
    assert device_memory(CONFIG, settings()).total < device_memory(CONFIG, longest).total < 24e9


@pytest.mark.parametrize(
    "changes",
    [
        {"max_model_len": 32768, "max_num_seqs": 32},
        {"tensor_parallel_size": 1, "dtype": "float32"},
        {"buckets": {"thinker_prefill": [(32768, 32768)]}, "max_model_len": 32768},
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(changes):
    with pytest.raises(InputError, match=r"need \d+\.\d GB of a core's 24 GB .*--max-model-len") as refused:
        check_fits(CONFIG, settings(**changes))
    assert refused.value.code == "does_not_fit"


def test_only_components_on_the_device_count():
    chosen = settings(components=["thinker", "talker", "dit"], place={"dit": "cpu"})
    assert set(device_memory(CONFIG, chosen).components) == {"thinker", "talker"}
    assert device_memory(CONFIG, settings(backend="cpu", max_num_seqs=256)).total == 0


def on_a_gpu(gigabytes, **options):
    with installed_gpu(memory=int(gigabytes * 1e9)):
        chosen = settings_for_device(
            SimpleNamespace(config=CONFIG), {"backend": "cuda", **options}, Progress()
        )
        check_fits(CONFIG, chosen)
        return chosen, device_memory(CONFIG, chosen)


@pytest.mark.parametrize(
    ("gigabytes", "options", "slots"),
    [
        (32, {}, 16),
        (25.5, {}, 4),
        (25.5, {"components": "thinker"}, 4),  # so that the other components can still be added
        (22, {"components": "thinker"}, 16),  # here they never can
        (32, {"kv_cache_tokens": 65536}, 4),
    ],
)
def test_the_default_slots_give_way_on_a_small_device_and_say_so(capsys, gigabytes, options, slots):
    assert on_a_gpu(gigabytes, **options)[0].max_num_seqs == slots
    assert ("--max-num-seqs is 4" in capsys.readouterr().err) == (slots == 4)


def test_slots_that_were_asked_for_never_give_way():
    with pytest.raises(InputError, match=r"--max-num-seqs \(16\)"):
        on_a_gpu(25.5, max_num_seqs=16)


def test_sixteen_slots_leave_a_40_gb_gpu_its_margin():
    chosen, memory = on_a_gpu(40)
    assert chosen.max_num_seqs == 16 and memory.total <= 32e9
