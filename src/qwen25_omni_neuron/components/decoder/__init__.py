"""What the Thinker and the Talker share: bucket shapes, weight names and the host side."""
