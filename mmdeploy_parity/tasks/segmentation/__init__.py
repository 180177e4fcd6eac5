"""mmseg's segmentors."""
