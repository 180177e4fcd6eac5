"""How a converted model is made and run. A runtime never knows what the outputs mean."""
