"""Participant-level input: the selected scans of a raw or preprocessed dataset."""
