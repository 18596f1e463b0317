"""The coordinator's part: wait for the sites, run the job with them, and run it again when one is replaced."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from thinwire._utils.errors import InputError, NodeError, StorageError
from thinwire._utils.interrupts import Interrupted, Interrupts
from thinwire._utils.storage import AnyPath
from thinwire.data import no_rows
from thinwire.methods.driver import Callback
from thinwire.network.remote import Address, Credentials, Hub, Patience, Restart
from thinwire.network.remote.frames import Kind, Reason
from thinwire.network.remote.hub import COORDINATOR
from thinwire.results.result import Result
from thinwire.runtime.backends import process
from thinwire.runtime.job import Job
from thinwire.settings import takes
from thinwire.settings.catalogue import FOR_SERVE
from thinwire.sites.certificates import split_names
from thinwire.sites.participant import attempt, check_paths, finish, one_node, save
from thinwire.sites.request import Request

log = logging.getLogger("thinwire")
MAX_SITES = 1_000


@takes(FOR_SERVE)
def serve(
    data: Any = None,
    *,
    listen: str,
    sites: int | str | Sequence[str],
    certs: AnyPath,
    path: bool = False,
    checkpoint: AnyPath | None = None,
    timeout: float | None = None,
    out: AnyPath | None = None,
    callback: Callback | None = None,
    **keywords: Any,
) -> Result:
    """Coordinate a fit, or a path, to the rows of sites that join.

    Parameters
    ----------
    data
        The coordinator's own rows, if any: a file, a DataFrame or ``(X, y)``. No threshold guards them.
    listen
        ``HOST:PORT`` to wait at.
    sites
        How many sites take part, or their names.
    certs
        The coordinator's certificate folder.
    path
        Fit a path, as giving any keyword of `PathSettings`, such as `cv`, implies.
    out
        Where to save the model before the sites are released.

    Returns
    -------
    Result
        The model of all rows, or a `PathResult`.

    Raises
    ------
    NodeError
        If sites decline, fail or stay away. It names each, with the kind of its reason.
    ResultStorageError
        If `out` cannot be written. The sites get the model all the same, and the error holds the `result`.

    See Also
    --------
    make_certificates : Make each participant's folder.
    join : A site's part.

    Examples
    --------
    A rehearsal on one machine, with a thread as the site:

    >>> import socket, tempfile, numpy as np, thinwire
    >>> from concurrent.futures import ThreadPoolExecutor
    >>> with socket.create_server(("127.0.0.1", 0)) as free:
    ...     address = f"127.0.0.1:{free.getsockname()[1]}"
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
    ...     certs = thinwire.make_certificates(folder, host="127.0.0.1", sites=["north"])
    ...     site = pool.submit(thinwire.join, address, (X, X @ [2.0, 0.0]), certs=certs["north"], timeout=60)
    ...     result = thinwire.serve(listen=address, sites=1, certs=certs["coordinator"], timeout=60, l1=0.01)
    >>> result.coef.round(1), site.result().converged
    (array([2., 0.]), True)
    """
    request, address, patience = Request.make(keywords, path), Address.parse(listen), Patience.of(timeout)
    expected, credentials = _expected(sites), Credentials.load(certs, COORDINATOR)
    check_paths(data, checkpoint, out)
    rows = no_rows(COORDINATOR) if data is None else one_node(data, request.settings)
    with process("local"), Interrupts() as interrupts:
        hub = Hub(address, credentials, expected, request.text, patience, interrupts)
        result: Result | None = None
        unwritten: StorageError | None = None
        problem: str | None = "it met an error, which its own output names"  # that error may quote a cell
        try:
            while problem is not None:
                try:
                    engine, start = hub.start(checkpoint is not None)
                    job = Job.agree(engine, [rows], request.settings)
                    result = attempt(request, job, start, checkpoint, interrupts, callback)
                    unwritten = save(result, out)
                    hub.receive(Kind.DONE)
                    problem = None
                except Restart:
                    log.info("a site has been started again; all go back to the last checkpoint, or to the start")
        except (NodeError, Interrupted) as error:
            problem = str(error)
            if result is None:
                raise
            log.warning(f"the fit is complete, but not every site has confirmed that it has the model: {error}")
        except (StorageError, MemoryError) as error:
            problem = f"it {(Reason.MEMORY if isinstance(error, MemoryError) else Reason.STORAGE).text}"
            raise
        finally:
            hub.close(problem)
    assert result is not None
    return finish(result, unwritten)


def _expected(sites: int | str | Sequence[str]) -> int | list[str]:
    if isinstance(sites, str) and sites.strip().removeprefix("-").isdecimal():
        sites = int(sites)
    expected = sites if isinstance(sites, int) else sorted(set(split_names(sites)))
    if not 1 <= (expected if isinstance(expected, int) else len(expected)) <= MAX_SITES:
        raise InputError(f"sites is a number from 1 to {MAX_SITES:,}, or the sites' names, not {sites!r}")
    return expected
