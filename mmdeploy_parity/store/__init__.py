"""What a run leaves on disk: JSON, arrays and thumbnails, never pickles."""
