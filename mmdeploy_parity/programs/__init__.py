"""What happens around a model, as data and NumPy, and the checks of programs that do it themselves."""
