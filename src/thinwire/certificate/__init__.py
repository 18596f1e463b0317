"""The tests that end a fit. docs/certificate.md derives them."""
