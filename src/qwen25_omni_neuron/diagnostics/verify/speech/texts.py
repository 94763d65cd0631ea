"""The built-in texts. They are model-written, and avoid numbers, names and words with two spellings."""

# ruff: noqa: RUF001

from dataclasses import dataclass

SHORT_TEXTS = 3


@dataclass(frozen=True)
class Language:
    """The sentences of one language, and the words that ask the model to say them."""

    name: str
    code: str
    measure: str  # word or character error rate
    instruction: str
    persona: str
    sentences: tuple[str, ...]
    separator: str

    @property
    def short_texts(self) -> tuple[str, ...]:
        """The sentences that are spoken one at a time."""
        return self.sentences[:SHORT_TEXTS]

    @property
    def long_text(self) -> str:
        """All the sentences. They make two passages."""
        return self.separator.join(self.sentences)


ENGLISH = Language(
    name="English",
    code="en",
    measure="WER",
    instruction="Say exactly this, and nothing else: ",
    persona="You are Mira, a cheerful guide at a small museum. You speak warmly and clearly.",
    sentences=(
        "When the rain stopped, we walked down to the river and watched the fishing boats come back home.",
        "My sister keeps a small garden behind her house, where she grows yellow flowers every summer.",
        "Please remember to close the kitchen window before you leave, because the nights are getting cold.",
        "The children were playing in the park while their parents talked about the price of vegetables.",
        "After dinner, the old teacher told us a funny story about his journey across the mountains.",
        "Nobody wanted to go to bed early, so we made some hot chocolate and listened to music together.",
        "In the morning, a friendly driver took us to the station and helped us carry our heavy bags.",
        "The train moved slowly through green fields, and many of the passengers soon fell asleep.",
        "We finally arrived in the city, feeling tired but happy, and promised to visit again next year.",
    ),
    separator=" ",
)
CHINESE = Language(
    name="Chinese",
    code="zh",
    measure="CER",
    instruction="请一字不差地说出下面的话，不要说别的：",
    persona="你是小雨，是博物馆里热情的讲解员。你说话亲切，吐字清楚。",
    sentences=(
        "今天的天气非常好，我们打算下午去公园散步，然后回家吃饭。",
        "我的朋友在大学学习历史，周末经常去图书馆看书。",
        "离开房间以前，请记得关上窗户，因为晚上可能会下雨。",
        "孩子们在学校门口玩游戏，家长们在旁边讨论工作。",
        "吃完晚饭以后，老师给大家讲了自己年轻时候的故事。",
        "大家都不想太早睡觉，所以坐在客厅里喝茶听音乐。",
        "早上，热情的司机把我们送到车站，还帮忙搬了行李。",
        "火车慢慢经过美丽的农村，很多旅客已经开始休息了。",
        "我们终于来到这座城市，虽然很累，但是心里特别高兴。",
    ),
    separator="",
)
LANGUAGES = (ENGLISH, CHINESE)

# No text gives a reason to call it.
TOOL = {
    "type": "function",
    "function": {
        "name": "convert_currency",
        "description": "Converts an amount of money into another currency.",
        "parameters": {
            "type": "object",
            "properties": {"amount": {"type": "number"}, "currency": {"type": "string"}},
            "required": ["amount", "currency"],
        },
    },
}
