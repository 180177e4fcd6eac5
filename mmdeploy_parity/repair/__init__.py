"""Repairs: faithful rewriters, graph edits and searches."""
