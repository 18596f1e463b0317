"""Fits across organisations: sites dial one coordinator over mutual TLS, and keep their rows."""

from thinwire.sites.certificates import make_certificates
from thinwire.sites.coordinator import serve
from thinwire.sites.participant import ResultStorageError
from thinwire.sites.site import join

__all__ = ["ResultStorageError", "join", "make_certificates", "serve"]
