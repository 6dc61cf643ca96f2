"""Resumable jobs: the runner, its journal and the checks of an output path."""
