"""Set the int8 repair beside each option of the toolkit, on trained models."""
