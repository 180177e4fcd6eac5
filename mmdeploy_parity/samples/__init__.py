"""The inputs on which models are compared."""
