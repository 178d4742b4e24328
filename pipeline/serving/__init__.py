"""Answers texts over HTTP."""
