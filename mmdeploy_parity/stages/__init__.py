"""The stages of a deploy config."""
