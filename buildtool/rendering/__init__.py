"""Turning values into text for people: phrases, templates and HTML pages."""
