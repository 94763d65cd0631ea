"""How a live video's frames are paired and thinned."""

from hypothesis import given
from hypothesis import strategies as st

from qwen25_omni_neuron.inputs.video.pairing import Pair, pair_up, thinned

TIMES = st.lists(st.integers(0, 30_000), min_size=1, max_size=60).map(sorted)


@given(st.sampled_from([1, 2]), st.integers(0, 800), st.lists(st.integers(0, 200), min_size=2, max_size=40))
def test_a_steady_camera_has_a_files_times_whatever_its_phase_and_jitter(ticks, phase, delays):
    times = [phase + 500 * ticks * index + delay for index, delay in enumerate(delays)]
    last = len(times) - 1
    assert pair_up(times) == [Pair(ticks * at, at, min(at + 1, last)) for at in range(0, len(times), 2)]


@given(TIMES, st.integers(1, 60))
def test_a_later_frame_changes_only_the_last_pair(times, count):
    earlier = pair_up(times[:count])[:-1]
    assert pair_up(times)[: len(earlier)] == earlier


@given(TIMES, st.integers(0, 20))
def test_the_frames_that_are_kept_pair_up_as_they_did(times, most):
    pairs = thinned(pair_up(times), most)
    kept = [times[index] for pair in pairs for index in sorted({pair.first, pair.second})]

    def shown(pairs, times):
        return [(pair.tick, times[pair.first], times[pair.second]) for pair in pairs]

    assert min(1, most) <= len(pairs) <= most
    assert shown(pair_up(kept), kept) == shown(pairs, times)
