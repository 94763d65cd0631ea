"""Settings under which short inputs cross every bucket boundary."""

CONTEXT = 1024
TALKER_CONTEXT = CONTEXT + 4098

SMALL = {
    "backend": "cpu",
    "dtype": "float32",
    "max_model_len": CONTEXT,
    "max_num_seqs": 4,
    "kv_cache_tokens": 8 * CONTEXT,
    "progress": False,
    "buckets": {
        "thinker_prefill": [(16, 128), (64, 128), (64, CONTEXT)],
        "thinker_decode": [(1, 128), (1, CONTEXT), (4, CONTEXT)],
        "talker_prefill": [(16, 128), (128, TALKER_CONTEXT)],
        "talker_decode": [(1, 128), (1, TALKER_CONTEXT), (4, TALKER_CONTEXT)],
        "vision": [256, 1536],
        "audio": [1, 2],
        "dit": [2, 4],
        "dit_steps": [(2, 3), (2, 4), (4, 4)],
    },
}


def user(*content):
    """A one-turn conversation. A string is a text item."""
    items = [{"type": "text", "text": item} if isinstance(item, str) else item for item in content]
    return [{"role": "user", "content": items}]
