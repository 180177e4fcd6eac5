"""The report's forms: terminal, JSON, HTML and JUnit. No torch, and no OpenMMLab package."""
