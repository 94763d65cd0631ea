"""What the Thinker and the Talker share: their buckets, their catalog entry and their host side."""
