"""The coordinator's part: wait for the sites, run the job with them, and run it again when one is replaced."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from thinwire._utils.errors import InputError, NodeError, StorageError
from thinwire._utils.interrupts import Interrupted, Interrupts
from thinwire._utils.storage import AnyPath
from thinwire.data import READING, Rows, no_rows
from thinwire.methods.driver import Callback
from thinwire.network import Network
from thinwire.network.counting import Counting
from thinwire.network.files import FileHub, Mailbox, Waiting
from thinwire.network.remote import Address, Credentials, Hub, Identity, Patience, Reason, Restart
from thinwire.network.remote.ends import CoordinatorEnd
from thinwire.network.remote.identity import COORDINATOR
from thinwire.runtime.backends import process
from thinwire.runtime.job import Job
from thinwire.settings import Settings, takes
from thinwire.settings.catalogue import FOR_SERVE
from thinwire.sites.certificates import split_names
from thinwire.sites.participant import (
    attempt,
    check_outputs_suit,
    check_paths,
    check_transport,
    counts_again,
    finish,
    load_plan,
    one_node,
    save,
)
from thinwire.sites.request import Request
from thinwire.study import read_node

log = logging.getLogger("thinwire")
MAX_SITES = 1_000


@takes(FOR_SERVE)
def serve(
    data: Any = None,
    *,
    listen: str | None = None,
    sites: int | str | Sequence[str],
    certs: AnyPath,
    plan: Any = None,
    path: bool = False,
    exchange: AnyPath | None = None,
    step: bool = False,
    checkpoint: AnyPath | None = None,
    timeout: float | None = None,
    out: AnyPath | None = None,
    report: AnyPath | None = None,
    callback: Callback | None = None,
    **keywords: Any,
) -> Any:
    """Coordinate a fit, a path or a study on the rows of sites that join.

    With two or more sites, their sums are masked unless the method or ``masked=False`` rules that out.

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
    plan
        A study's plan, or its TOML file, in place of the keywords of one model.
    path
        Fit a path, as giving any keyword of `PathSettings`, such as `cv`, implies.
    exchange
        A folder for files, in place of `listen`.
    step
        With `exchange`: do what can be done now, and raise `Waiting` for the rest. It needs a `checkpoint`.
    report
        A folder for a study's report and tables.
    out
        Where to save the model before the sites are released.

    Returns
    -------
    Result
        The model of all rows, a `PathResult` or a `StudyResult`.

    Raises
    ------
    NodeError
        If sites decline, fail or stay away. It names each, with the kind of its reason.
    Waiting
        If a `step` has done what it can. Its message says which files go where.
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
    check_transport(listen, "--listen HOST:PORT", exchange, step=step)
    request, patience = Request.make(keywords, path, _expected(sites), load_plan(plan)), Patience.of(timeout)
    address, credentials = listen and Address.parse(listen), Credentials.load(certs, COORDINATOR)
    check_paths(data, checkpoint, out)
    check_outputs_suit(request, out, report)
    node = _own_node(request, data, {name: value for name, value in keywords.items() if name in READING})
    if not request.is_masked:
        reason = "there is only one site" if request.count == 1 else "each site must join with --allow-unmasked"
        log.info(f"the sums of this job are not masked: {reason}")
    with process("local"), Interrupts() as interrupts:
        hub: CoordinatorEnd
        if address:
            hub = Hub(address, credentials, request.sites, request.text, patience, interrupts)
        else:
            mailbox = Mailbox(str(exchange), checkpoint, Identity(credentials), step, timeout, interrupts)
            hub = FileHub(mailbox, request.sites, request.text)
        result = unwritten = None
        problem: str | None = "it met an error, which its own output names"  # that error may quote a cell
        try:
            while problem is not None:
                try:
                    engine, start = hub.start(checkpoint is not None and request.study is None, request.is_masked)
                    folder = checkpoint if start.saves else None
                    result = attempt(request, engine, node, _agree, folder, interrupts, callback)
                    unwritten = save(result, out, report)
                    hub.conclude()
                    problem = None
                except Restart:
                    log.info("a site has been started again; all go back to the last checkpoint, or to the start")
        except Waiting:
            problem = None
            raise
        except (NodeError, Interrupted) as error:
            problem = None if exchange and checkpoint and isinstance(error, Interrupted) else _for_sites(error, request)
            if result is None:
                raise
            log.warning(f"the fit is complete, but not every site has confirmed that it has the model: {error}")
        except (StorageError, MemoryError) as error:
            problem = f"it {(Reason.MEMORY if isinstance(error, MemoryError) else Reason.STORAGE).text}"
            raise
        except InputError:
            problem = None if step else problem  # it can be mended before the next step
            raise
        finally:
            hub.close(problem)
    return finish(result, unwritten)


def _for_sites(error: Exception, request: Request) -> str:
    """Under masks, that a site declines may say something of its rows, so the others are not told which one did."""
    refusals = [reason.text for reason in Reason if reason.is_refusal and reason.text in str(error)]
    return f"a site {refusals[0]}" if refusals and request.is_masked else str(error)


def _own_node(request: Request, data: Any, reading: dict[str, Any]) -> Any:
    if request.study is None:
        return no_rows(COORDINATOR) if data is None else one_node(data, request.settings)
    return read_node(request.study, data, reading, COORDINATOR if data is None else None)


def _agree(name: str, settings: Settings, network: Network, rows: Rows) -> Job:
    if counts_again(job := Job.agree(network, [rows], settings)):
        Counting(network, None).check_again()
    return job


def _expected(sites: int | str | Sequence[str]) -> int | list[str]:
    if isinstance(sites, str) and sites.strip().removeprefix("-").isdecimal():
        sites = int(sites)
    expected = sites if isinstance(sites, int) else sorted(set(split_names(sites)))
    if not 1 <= (expected if isinstance(expected, int) else len(expected)) <= MAX_SITES:
        raise InputError(f"sites is a number from 1 to {MAX_SITES:,}, or the sites' names, not {sites!r}")
    return expected
