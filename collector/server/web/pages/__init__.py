"""A module for each page. It asks its questions, and returns what the template of the same name shows."""
