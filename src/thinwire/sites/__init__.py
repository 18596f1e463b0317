"""Fits across organisations: sites keep their rows, and reach one coordinator over mutual TLS or by files.

`coordinator` and `site` are the two parts, and `participant` what they share. At a site, `consent` says what is asked,
`policy` and `pooled` hold the rows against the thresholds, `gate` is the one way out, and `audit` records it all.
"""

from thinwire.network.files import Waiting
from thinwire.sites.certificates import make_certificates, request_certificate
from thinwire.sites.coordinator import serve
from thinwire.sites.offline import Review, check_plan
from thinwire.sites.participant import ResultStorageError
from thinwire.sites.site import join

__all__ = [
    "ResultStorageError",
    "Review",
    "Waiting",
    "check_plan",
    "join",
    "make_certificates",
    "request_certificate",
    "serve",
]
