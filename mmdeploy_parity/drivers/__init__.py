"""What each command does: it chooses a task and the models, and hands them to the pipeline."""
