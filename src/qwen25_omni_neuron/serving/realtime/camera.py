"""Tells a camera's frames from pictures, and makes those of a turn into its video.

The protocol has no video, so clients send each frame as an item. A frame that the model will not see is
deleted, so the client's list of items always says what the model has.
"""

import math

from qwen25_omni_neuron.inputs.video.pairing import Pair, pair_up, thinned
from qwen25_omni_neuron.serving.realtime.items import FrameItem, MessageItem, TurnItem
from qwen25_omni_neuron.serving.realtime.state import SessionState

# Pictures of one size are a camera's once they have come at three moments, with no other item between them.
# Each moment is at least LEAST_GAP_MS of sound after the one before.
LEAST_GAP_MS, MOST_GAP_MS, CAMERA_MOMENTS = 250, 5000, 3
VIDEO_SHARE = 3 / 8  # of the context, for one turn's frames

_TAKEN_FOR_A_CAMERA = (
    "These pictures come as a camera's do. Those in a turn become its video, and of the others only the "
    "newest is kept. To keep a picture, give its item a text part too."
)
_THINNED = "To fit the context, this turn's video has fewer frames a second than were sent."
_RESIZED = "The frames changed their size, so this turn's video has only those that came after that."


class _Cadence:
    """Judges by their sizes and times whether pictures come from a camera."""

    def __init__(self) -> None:
        self._last: FrameItem | None = None
        self._after: str | None = None  # the id of the other item that came before it
        self.moments = self._moment_ms = 0

    @property
    def is_camera(self) -> bool:
        return self.moments >= CAMERA_MOMENTS

    def note(self, item: FrameItem, after: str | None) -> FrameItem | None:
        """Records a picture. Returns the previous picture if both may come from one camera."""
        last, is_next = self._last, self.is_camera or after == self._after
        self._last, self._after = item, after
        is_alike = last and last.frame.original == item.frame.original
        if not (last and is_next and is_alike and item.at_ms - last.at_ms <= MOST_GAP_MS):
            self.moments, self._moment_ms = 1, item.at_ms
            return None
        if item.at_ms - self._moment_ms >= LEAST_GAP_MS:
            self.moments, self._moment_ms = self.moments + 1, item.at_ms
        return last


class Camera:
    """Tracks the pictures that a session got as items of their own, and groups a camera's into videos."""

    def __init__(self, state: SessionState) -> None:
        self._conversation = state.conversation
        self.budget = int(state.service.info.max_model_len * VIDEO_SHARE)  # tokens, for one turn's frames
        self._loose: list[FrameItem] = []  # no turn has taken them, and no reply has followed them
        self._shown: FrameItem | None = None  # the last that was added as a picture
        self._cadence = _Cadence()
        self._losses: dict[str, int] = {}  # each warning about dropped frames, with its latest time in ms

    def add(self, item: FrameItem, start_ms: int, pause_ms: int | None) -> bool:
        """Adds a camera's frame to the conversation. For any other picture, it only returns False.

        `start_ms` is the earliest at which the present turn starts. If it may have ended at `pause_ms`, its
        reply is under way, so what the model sees of it must not change.
        """
        is_paused, cadence, items = pause_ms is not None, self._cadence, self._conversation.items
        was_camera = cadence.is_camera
        before = cadence.note(
            item, next((each.id for each in items[::-1] if not isinstance(each, FrameItem)), None)
        )
        self._settle()
        is_repeat = cadence.moments > 1 and self._repeats_the_scene(item, is_paused)
        if not cadence.is_camera and not is_repeat:
            if before and before.at_ms == item.at_ms:  # photos that were sent together
                self._loose = [each for each in self._loose if each is not before]
            else:
                self._loose.append(item)
            self._shown = item
            return False
        item.is_from_camera = True
        item.warnings = [_TAKEN_FOR_A_CAMERA] if cadence.is_camera and not was_camera else []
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
        if not is_paused:
            self._note_losses(item, start_ms, is_thinned=len(kept) < len(pairs))
        seen = [each for each in frames if pause_ms is not None and each.at_ms <= pause_ms]
        self._drop_hidden(but=[*seen, *_frames_of(kept, frames)])
        return True

    def whole_pairs(self, start_ms: int) -> list[str]:
        """Returns an id for each of the current turn's frame pairs that no later frame can change."""
        frames, pairs = self._pairs(start_ms, math.inf)
        return [frames[pair.second].id for pair in pairs if pair.second != pair.first]

    def film(self, turn: TurnItem, end_ms: int, budget: int) -> list[MessageItem]:
        """Attaches a turn's frames, if there are two or more. Returns the history with that turn appended."""
        self._settle()
        frames, pairs = self._pairs(turn.start_ms, end_ms)
        kept = self._within(budget, frames, pairs)
        chosen = _frames_of(kept, frames)
        turn.frames = chosen if len(chosen) > 1 else []
        warnings = [text for text, at_ms in self._losses.items() if at_ms > turn.start_ms]
        warnings += [_THINNED] * (len(kept) < len(pairs))
        warnings += [_TAKEN_FOR_A_CAMERA] * any(not each.is_from_camera for each in turn.frames)
        turn.warnings = list(dict.fromkeys([*turn.warnings, *warnings]))
        replaced = self._replaced_by(turn)
        return [*(item for item in self._conversation.items if item not in replaced), turn]

    def give(self, turn: TurnItem) -> None:
        """Keeps the frames of a turn that is being committed, and drops the camera's other frames."""
        for item in self._replaced_by(turn):
            item.hide()
        self._drop_hidden(but=turn.frames)
        self._loose = []

    def _note_losses(self, item: FrameItem, start_ms: int, is_thinned: bool) -> None:
        hidden = (each for each in self._loose if not each.is_shown and each.at_ms >= start_ms)
        if any(each.frame.original != item.frame.original for each in hidden):
            self._losses[_RESIZED] = item.at_ms
        if is_thinned:
            self._losses[_THINNED] = item.at_ms

    def _settle(self) -> None:
        """Stops tracking frames that were deleted, and shown pictures that another item has followed."""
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
        """Drops a repeated frame. The original takes the repeat's time, if that moves it into the turn."""
        assert self._shown
        self._conversation.drop([repeat])
        self._shown.is_from_camera |= self._cadence.is_camera
        if self._loose[-1:] == [self._shown] and self._shown.at_ms < start_ms and not is_paused:
            self._shown.at_ms = repeat.at_ms

    def _pairs(self, start_ms: int, end_ms: float) -> tuple[list[FrameItem], list[Pair]]:
        """Returns the frames in a time range that have the newest size, and their pairs."""
        frames = [each for each in self._loose if start_ms <= each.at_ms <= end_ms]
        newest = ([each for each in frames if each.is_from_camera] or frames)[-1:]
        sizes = [(each.frame.original, each.frame.grid) for each in newest]
        # While no sound comes, as between the turns of push-to-talk, each frame outdates the one before.
        by_time = {each.at_ms: each for each in frames if (each.frame.original, each.frame.grid) in sizes}
        frames = list(by_time.values())
        return frames, pair_up([each.at_ms - start_ms for each in frames])

    def _within(self, budget: int, frames: list[FrameItem], pairs: list[Pair]) -> list[Pair]:
        return thinned(pairs, budget // math.prod(frames[0].frame.grid)) if frames else []

    def _replaced_by(self, turn: TurnItem) -> list[FrameItem]:
        """The frames that are no longer shown as still pictures once this turn has its video."""
        return [each for each in self._loose if turn.frames and (each.is_from_camera or each in turn.frames)]

    def _drop_hidden(self, but: list[FrameItem]) -> None:
        spare = [each for each in self._loose if not each.is_shown and each not in but]
        self._conversation.drop(spare)
        self._loose = [each for each in self._loose if each not in spare]


def _frames_of(pairs: list[Pair], frames: list[FrameItem]) -> list[FrameItem]:
    return [frames[index] for pair in pairs for index in sorted({pair.first, pair.second})]
