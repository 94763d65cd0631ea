"""The Talker: Thinker states in, speech codes out."""
