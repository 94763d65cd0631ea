"""The `qwen25-omni` command: one file a command, and no logic of its own."""
