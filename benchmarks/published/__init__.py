"""Score the verdicts, the causes and the repairs on models that others have published."""
