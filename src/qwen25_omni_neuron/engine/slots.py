"""The KV slots. A request has the same one in the Thinker and in the Talker."""


class Slots:
    def __init__(self, count: int) -> None:
        self._free = list(range(count))

    def has_free(self) -> bool:
        return bool(self._free)

    def take(self) -> int:
        return self._free.pop(0)

    def give_back(self, slot: int) -> None:
        self._free.append(slot)
