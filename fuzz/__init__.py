"""Coverage-guided fuzzing of netkiln's own parsers. Only `__main__` needs atheris."""
