"""Writes a few model-written questions in the layout of each benchmark's data set.

Each goes into a folder with its name on the hub, which `datasets` looks for first. It runs in the harnesses'
environment, in a folder that holds 0.png, 0.wav, 0.mp3 and the same with 1.
"""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def write(name, subsets):
    """`subsets` has the rows of each subset's splits."""
    folder, configs = Path(name), []
    folder.mkdir(parents=True)
    for subset, splits in subsets.items():
        files = [{"split": split, "path": f"{subset}-{split}.parquet"} for split in splits]
        configs.append({"config_name": subset, "data_files": files})
        for file, rows in zip(files, splits.values(), strict=True):
            pq.write_table(pa.Table.from_pylist(rows), folder / file["path"])
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")


def media(name):
    return {"bytes": Path(name).read_bytes(), "path": name}


FACTS = [
    ("What do bees make?", ["honey", "steel", "glass bottles for storing rain water"]),
    ("What does water become when it freezes?", ["ice", "steam", "a kind of sand"]),
    ("Which planet do we live on?", ["Earth", "Mars", "the Moon"]),
    ("Why do plants need sunlight?", ["to make their food from water and air", "to sleep", "to hide"]),
    ("Which is the heaviest?", ["a whale", "a feather", "an elephant"]),
    ("What is seven times eight?", ["56", "54", "64"]),
]
ARC = [
    {"question": question, "choices": {"text": texts, "label": list("ABC")}, "answerKey": "A"}
    for question, texts in FACTS
]
write("allenai/ai2_arc", {"ARC-Easy": dict.fromkeys(("train", "validation", "test"), ARC)})

SUMS = [
    {
        "question": f"A box has {a} pens, and {b} go in. How many now?",
        "answer": f"{a} + {b} = {a + b}\n#### {a + b}",
    }
    for a, b in [(2, 3), (4, 4), (1, 6), (5, 2), (3, 6), (2, 2), (47, 38)]
]
write("openai/gsm8k", {"main": {"train": SUMS[:5], "test": SUMS[5:]}})

CLIPS = [
    {"audio": media(f"{n}.wav"), "transcript": "A RISING TONE", "audio_id": str(n), "audio_duration": 1.0}
    for n in (0, 1)
]
write("lmms-lab/Librispeech-concat", {"default": {"test_clean": CLIPS[:1], "test_other": CLIPS[1:]}})

HEARD = {"question": "What is it?", "choices": '["a tone", "a dog"]', "answer": "a tone", "task": "sound"}
write("lmms-lab/mmau", {"default": {"test_mini": [HEARD | {"audio": media(f"{n}.wav")} for n in (0, 1)]}})

SEEN = {"question": "What is in <image 1>?", "options": "['noise', 'a cat']", "answer": "A"}
SEEN |= {"id": "1", "question_type": "multiple-choice", "img_type": "['Photographs']"}
SEEN |= {"subfield": "Noise", "explanation": "", "topic_difficulty": "Easy"}
write("AI-ModelScope/MMMU", {"Art": {"validation": [SEEN | {"image_1": media(f"{n}.png")} for n in (0, 1)]}})

BOTH = {"question": "What happens?", "options": ["Nothing.", "Rain."], "answer": "Nothing.", "index": 0}
BOTH |= dict.fromkeys(("task type", "audio type", "image content", "audio content"), "noise")
BOTH_ROWS = [BOTH | {"image": media(f"{n}.png"), "audio": media(f"{n}.mp3")} for n in (0, 1)]
write("m-a-p/OmniBench", {"default": {"train": BOTH_ROWS}})

SAMPLE = {"prompt_text": "A tone.", "audio": media("0.wav")}
TEXTS = {"en": "The ferry leaves at seven.", "zh": "渡轮七点出发。"}
write("evalscope/Seed-TTS-Eval", {name: {"train": [SAMPLE | {"text": text}]} for name, text in TEXTS.items()})
