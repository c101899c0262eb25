"""Grades and annotations: their vocabulary, their scales, and one label per image."""
