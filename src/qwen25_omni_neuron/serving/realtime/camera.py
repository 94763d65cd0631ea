"""Tells a camera's frames from pictures, and makes those of a turn into its video.

The protocol has no video, so clients send each frame as an item. A frame that the model will not see is
deleted, so the client's list of items always says what the model has.
"""

import math

from qwen25_omni_neuron.inputs.video.pairing import Pair, pair_up, thinned
from qwen25_omni_neuron.serving.realtime.items import FrameItem, Item, TurnItem
from qwen25_omni_neuron.serving.realtime.state import SessionState

# Pictures of one size are a camera's from the third in a row, with this much sound between each two.
LEAST_GAP_MS, MOST_GAP_MS, CAMERA_STREAK = 250, 5000, 3
VIDEO_SHARE = 3 / 8  # of the context, for one turn's frames

_TAKEN_FOR_A_CAMERA = (
    "These pictures come as a camera's do. Those in a turn become its video, and of the others only the "
    "newest is kept. To keep a picture, give its item a text part too."
)
_THINNED = "To fit the context, this turn's video has fewer frames a second than were sent."


class Camera:
    """The pictures of a session that came by themselves."""

    def __init__(self, state: SessionState) -> None:
        self._conversation = state.conversation
        self.budget = int(state.service.info.max_model_len * VIDEO_SHARE)  # tokens, for one turn's frames
        self._loose: list[FrameItem] = []  # no turn has taken them, and no reply has followed them
        self._last: FrameItem | None = None  # the last that came
        self._shown: FrameItem | None = None  # the last that was added as a picture
        self._streak, self._thinned_at = 0, -1

    def add(self, item: FrameItem, start_ms: int, pause_ms: int | None) -> bool:
        """Adds a camera's frame to the conversation. For any other picture, it only returns False.

        `start_ms` is the earliest at which the present turn starts. If it may have ended at `pause_ms`, its
        reply is under way, so what the model sees of it must not change.
        """
        is_paused = pause_ms is not None
        self._count(item)
        self._settle()
        is_repeat = self._streak > 1 and self._repeats_the_scene(item, is_paused)
        if self._streak < CAMERA_STREAK and not is_repeat:
            self._loose.append(item)
            self._shown = item
            return False
        item.is_from_camera = True
        item.warnings = [_TAKEN_FOR_A_CAMERA] if self._streak == CAMERA_STREAK else []
        self._conversation.insert(item)
        if is_repeat:
            self._keep_the_scene(item, start_ms, is_paused)
            return True
        self._loose.append(item)
        if is_paused:
            item.hide()
        else:
            for each in self._loose[:-1]:
                if each.is_from_camera or each.frame.original == item.frame.original:
                    each.hide()
            self._shown = item
        frames, pairs = self._pairs(start_ms, math.inf)
        kept = self._within(self.budget, frames, pairs)
        if len(kept) < len(pairs) and not is_paused:
            self._thinned_at = item.at_ms
        seen = [each for each in frames if pause_ms is not None and each.at_ms <= pause_ms]
        self._drop_hidden(but=[*seen, *_frames_of(kept, frames)])
        return True

    def whole_pairs(self, start_ms: int) -> list[str]:
        """Names the pairs of the present turn that no later frame can change."""
        frames, pairs = self._pairs(start_ms, math.inf)
        return [frames[pair.second].id for pair in pairs if pair.second != pair.first]

    def film(self, turn: TurnItem, end_ms: int, budget: int) -> list[Item]:
        """Gives a turn its frames, if there are two or more. Returns the history that would end in it."""
        self._settle()
        frames, pairs = self._pairs(turn.start_ms, end_ms)
        kept = self._within(budget, frames, pairs)
        chosen = _frames_of(kept, frames)
        turn.frames = chosen if len(chosen) > 1 else []
        if (self._thinned_at > turn.start_ms or len(kept) < len(pairs)) and _THINNED not in turn.warnings:
            turn.warnings.append(_THINNED)
        replaced = self._replaced_by(turn)
        return [*(item for item in self._conversation.items if item not in replaced), turn]

    def give(self, turn: TurnItem) -> None:
        """Hands a turn that is being committed its frames, and drops the camera's others."""
        for item in self._replaced_by(turn):
            item.hide()
        self._drop_hidden(but=turn.frames)
        self._loose = []

    def _count(self, item: FrameItem) -> None:
        last, self._last = self._last, item
        # A camera that is known may go on while no sound comes, as between the turns of push-to-talk.
        least = 0 if self._streak >= CAMERA_STREAK else LEAST_GAP_MS
        is_alike = last is not None and last.frame.original == item.frame.original
        follows = last is not None and is_alike and least <= item.at_ms - last.at_ms <= MOST_GAP_MS
        self._streak = self._streak + 1 if follows else 1

    def _settle(self) -> None:
        """Lets go of frames that were deleted, and of pictures that a reply may have been about."""
        items = self._conversation.items
        said = max((at for at, item in enumerate(items) if not isinstance(item, FrameItem)), default=-1)
        present, newer = set(items), set(items[said + 1 :])
        self._loose = [each for each in self._loose if each in (newer if each.is_shown else present)]

    def _repeats_the_scene(self, item: FrameItem, is_paused: bool) -> bool:
        if is_paused and self._loose:
            return item.frame.looks_like(self._loose[-1].frame)
        shown = self._shown
        if not (shown and shown.is_shown and shown in self._conversation.items):
            return False
        return item.frame.looks_like(shown.frame)

    def _keep_the_scene(self, repeat: FrameItem, start_ms: int, is_paused: bool) -> None:
        """Drops a repeat. The frame that it repeats takes its time, if that brings it into the turn."""
        assert self._shown
        self._conversation.drop([repeat])
        self._shown.is_from_camera |= self._streak >= CAMERA_STREAK
        if self._loose[-1:] == [self._shown] and self._shown.at_ms < start_ms and not is_paused:
            self._shown.at_ms = repeat.at_ms

    def _pairs(self, start_ms: int, end_ms: float) -> tuple[list[FrameItem], list[Pair]]:
        """The frames of that time that have the newest size, and their pairs."""
        frames = [each for each in self._loose if start_ms <= each.at_ms <= end_ms]
        newest = ([each for each in frames if each.is_from_camera] or frames)[-1:]
        sizes = [(each.frame.original, each.frame.grid) for each in newest]
        frames = [each for each in frames if (each.frame.original, each.frame.grid) in sizes]
        return frames, pair_up([each.at_ms - start_ms for each in frames])

    def _within(self, budget: int, frames: list[FrameItem], pairs: list[Pair]) -> list[Pair]:
        return thinned(pairs, budget // math.prod(frames[0].frame.grid)) if frames else []

    def _replaced_by(self, turn: TurnItem) -> list[FrameItem]:
        """The frames that are no pictures once this turn has its video."""
        return [each for each in self._loose if turn.frames and (each.is_from_camera or each in turn.frames)]

    def _drop_hidden(self, but: list[FrameItem]) -> None:
        spare = [each for each in self._loose if not each.is_shown and each not in but]
        self._conversation.drop(spare)
        self._loose = [each for each in self._loose if each not in spare]


def _frames_of(pairs: list[Pair], frames: list[FrameItem]) -> list[FrameItem]:
    return [frames[index] for pair in pairs for index in sorted({pair.first, pair.second})]
