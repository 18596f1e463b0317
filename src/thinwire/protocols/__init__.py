"""Conversations between nodes that methods and the driver share: set-up, compressed sums and the certificate."""
