"""Presentation of results: a summary, a terminal table and an HTML page."""
