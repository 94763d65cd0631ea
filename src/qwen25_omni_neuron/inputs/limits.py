"""Limits on a request's size. Each is far above normal use, and is checked before the costly work."""

MAX_BYTES = 16 * 2**30  # a file that is read in place
MAX_COPIED_BYTES = 2 * 2**30  # a download, a pipe or a data: URL, of which we keep a copy
MAX_IMAGE_BYTES = 2**30
MAX_MESSAGES_BYTES = 2**28  # a JSON file of messages
MAX_PIXELS = 2**28  # an image or a frame; a phone's largest photo has 200 million
MAX_SECONDS = 6 * 3600  # a video, and how far into any file we read
MAX_AUDIO_SECONDS = 3600  # the sound taken from one item, and from all; the largest context holds 22 minutes
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 768_000
MAX_CHANNELS = 64
MAX_FRAMES = 10_000  # in a list, or sampled from a file
MAX_ITEMS = 1000  # images, clips and videos in a conversation
MAX_MESSAGES = 10_000
MAX_TOOL_CALLS = 10_000  # in a conversation
MAX_CHOICES, MAX_CHOICE_CHARACTERS = 1024, 2**17  # that `score` is given; the characters are of all together
MAX_SPOKEN_CHARACTERS = 50_000  # a text to read aloud: about an hour of English
MAX_NESTING = 32  # levels of JSON
MAX_REDIRECTS = 10
DOWNLOAD_SECONDS = 300  # for one URL, redirects included
STALL_SECONDS = 30  # for a server to send anything
