"""EditableGraph edits that keep a model inside the range of fp16 and leave its fp32 result unchanged."""
