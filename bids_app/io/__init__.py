"""Readers of BIDS datasets and writers of derivatives. All file naming is defined here."""
