"""What a model's outputs mean, and what they should be. A task never knows how a converted model is run."""
