"""Finds the gaps in a stream's playback, by the same rule for `bench` and for `lower`."""

from collections.abc import Sequence


def gaps_between(chunks: Sequence[tuple[float, float]]) -> list[float]:
    """The silences of a player that starts at the first chunk. Each chunk is (arrival time, length).

    A player that first buffers for the sum of these has none.
    """
    runs_out, gaps = chunks[0][0] if chunks else 0.0, []
    for came, seconds in chunks:
        if came > runs_out:
            gaps.append(came - runs_out)
        runs_out = max(runs_out, came) + seconds
    return gaps
