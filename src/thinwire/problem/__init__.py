"""Losses, penalties and passes over rows. Nothing here knows about networks or methods."""
