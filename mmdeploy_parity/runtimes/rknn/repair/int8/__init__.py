"""The search for an int8 build that passes: exact graph edits, narrower ranges, and only then fp16."""
