"""Profiles, as a page and as a trace."""
