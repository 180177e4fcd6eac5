"""Programs that go from an image to detections by themselves: an application, its results, and the SDK."""
