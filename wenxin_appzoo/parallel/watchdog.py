"""When a rank dies or stalls, the others name it and exit. This needs no Paddle.

Each rank has a small process beside it. A thread would not do: `Tensor.item()` keeps the GIL while
the device waits for a collective. These watchdogs report to the last rank's, which decides. A rank
that has entered fewer of a group's collectives than another is the one that is waited for.
"""

import faulthandler
import json
import math
import mmap
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from wenxin_appzoo.common.errors import RankEnded, one_line
from wenxin_appzoo.common.launch import launched_processes

# In seconds. docs/parallel.md states their sums.
_TICK = 0.2
_SETTLE = 0.6  # News of an effect may overtake news of its cause.
_GRACE = 3  # For a rank to exit by itself.
_LOST, _DOUBT = 60, 3  # Of a host's silence; the second, when something is already wrong.
_TO_STOP = 30  # For the others to follow a rank that has stopped on a signal.
_MOST_CHANNELS = 8192
_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as it; it._main()"

Cause = tuple[int, str]  # A rank, and what became of it.


@dataclass
class _Status:
    rank: int
    host: str
    log: str
    run: int = 0  # A script may make several.
    running: bool = False
    resumable: bool = False
    timeout: float = 0
    error: str = ""  # What ended its last run.
    failed: bool = False  # It was no signal.
    frozen: bool = False
    counts: dict[str, int] = field(default_factory=dict)  # By a group's ranks, or by "from>to".
    verdict: tuple[int, str] | None = None
    gone: bool = False  # These two are filled in by the receiver.
    silence: float = 0


class _Line:
    """A connection that carries whole statuses, so only the last matters. All else is ignored."""

    def __init__(self, link: socket.socket) -> None:
        self.link, self.silence, self.is_closed, self._rest = link, 0.0, False, b""
        self.status: _Status | None = None
        self._job = b"%08x " % zlib.crc32(",".join(_endpoints()).encode())

    def send(self, status: _Status, wait: bool = False) -> None:
        text = b"\n%s%s\n" % (self._job, json.dumps(vars(status)).encode())
        with suppress(OSError):
            self.link.sendall(text, 0 if wait else socket.MSG_DONTWAIT)

    def receive(self, elapsed: float) -> None:
        self.silence += elapsed
        try:
            data = b"" if self.is_closed else self.link.recv(1 << 20, socket.MSG_DONTWAIT)
            self.is_closed = not data
        except OSError as error:
            data = b""
            self.is_closed |= isinstance(error, ConnectionError)
        *lines, self._rest = (self._rest[-(1 << 20) :] + data).split(b"\n")
        for line in [it for it in lines if it.startswith(self._job)][-1:]:
            with suppress(ValueError, TypeError):
                self.status, self.silence = _Status(**json.loads(line[len(self._job) :])), 0.0
        if self.status:
            self.status.gone, self.status.silence = self.is_closed, self.silence


class _Rank:
    """This process, as its watchdog sees it."""

    def __init__(self) -> None:
        rank, (own, theirs) = int(os.environ["PADDLE_TRAINER_ID"]), socket.socketpair()
        host = f"{socket.gethostname()} ({_endpoints()[rank].rpartition(':')[0]})"
        name = f"workerlog.{os.environ.get('PADDLE_LOCAL_RANK', rank)}"
        self.status = _Status(rank, host, str(Path(os.environ.get("PADDLE_LOG_DIR", ""), name)))
        self.line = _Line(own)
        self.slots = self.status.counts  # It sends where they are, in memory that the two share.
        with tempfile.TemporaryFile(buffering=0) as shared, theirs:
            shared.write(bytes(8 * _MOST_CHANNELS))
            self.counts = memoryview(mmap.mmap(shared.fileno(), 0)).cast("q")
            arguments = Path(__file__).parents[2], os.getpid(), shared.fileno()
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, arguments)],
                stdin=theirs.fileno(),
                pass_fds=[shared.fileno()],
                start_new_session=True,  # fleetrun kills a rank's whole process group.
            )
        with suppress(OSError, ValueError):
            faulthandler.register(signal.SIGURG, 2)  # A signal that is otherwise ignored.

    def tell(self, **changes: object) -> None:
        vars(self.status).update(changes)
        self.line.send(self.status, wait=True)

    def is_anothers_fault(self, seconds: float) -> bool:
        with suppress(OSError):
            self.line.link.settimeout(seconds)
            return self.line.link.recv(1) == b"1"
        return False


_own: list[_Rank] = []  # One, from the first run on.


@contextmanager
def watched(timeout: float, resumable: bool) -> Iterator[None]:
    """Around a run of all ranks. Between runs, a rank may do as it likes, or end."""
    if not _own and os.name == "posix" and 1 < launched_processes() == len(_endpoints()):
        _own.append(_Rank())
    if not _own or (own := _own[0]).status.running:
        yield
        return
    own.tell(run=own.status.run + 1, running=True, error="", timeout=timeout, resumable=resumable)
    try:
        yield
    except BaseException as error:
        own.tell(error=one_line(error), failed=isinstance(error, Exception))
        # Meanwhile its sockets stay open, so the errors of the others come after this one.
        if own.is_anothers_fault(10 if isinstance(error, RankEnded) else 2):
            raise RankEnded from error
        raise
    finally:
        own.tell(running=False)


def channel_of(ranks: Sequence[int]) -> str:
    return ",".join(map(str, ranks))


def count(channel: str) -> None:
    """This rank enters an exchange that all the channel's ranks will enter."""
    for own in _own:
        if channel not in own.slots:
            own.slots[channel] = len(own.slots)
            own.tell()
        own.counts[own.slots[channel]] += 1


def _endpoints() -> list[str]:
    return os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")


# The rest runs in the watchdog's process.


class _Peers:
    """The last rank's port is the one that is always free: the first's may hold Paddle's store."""

    def __init__(self, rank: int) -> None:
        host, _, port = _endpoints()[-1].rpartition(":")
        self._address, self.is_last = (host, int(port)), rank == launched_processes() - 1
        self.lines: list[_Line] = []
        self._listener: socket.socket | None = None

    def hear(self, elapsed: float) -> dict[int, _Status]:
        with suppress(OSError):  # None is left to accept; or it is tried again.
            if self.is_last and not self._listener:
                self._listener = socket.create_server(self._address, backlog=socket.SOMAXCONN)
                self._listener.setblocking(False)
            while self._listener:
                self._add(self._listener.accept()[0])
            if not self.lines:
                self._add(socket.create_connection(self._address, timeout=1))
        for line in list(self.lines):
            line.receive(elapsed)
            if line.is_closed:
                line.link.close()
            if not line.status and (line.is_closed or line.silence > _LOST):
                self.lines.remove(line)
                line.link.close()
        return {it.status.rank: it.status for it in reversed(self.lines) if it.status}

    def tell(self, status: _Status) -> None:
        for line in self.lines:
            if line.status or not self.is_last:
                line.send(status)

    def leave(self) -> None:
        """Closing at once may reset a connection, and lose the last status."""
        until = time.monotonic() + 1
        for line in self.lines:
            with suppress(OSError):
                line.link.shutdown(socket.SHUT_WR)
        while time.monotonic() < until and not all(line.is_closed for line in self.lines):
            time.sleep(_TICK)
            for line in self.lines:
                line.receive(0)

    def _add(self, link: socket.socket) -> None:
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.lines.append(_Line(link))


def _main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # They mean "save and stop".
        signal.signal(number, signal.SIG_IGN)
    pid, counts = int(sys.argv[2]), memoryview(mmap.mmap(int(sys.argv[3]), 0)).cast("q")
    rank, peers = _Line(socket.socket(fileno=0)), _Peers(int(os.environ["PADDLE_TRAINER_ID"]))
    progress: object = None
    verdict: Cause | None = None
    still = suspected = alone = ending = 0.0
    is_alive, ticked = True, time.monotonic()
    while is_alive:
        select.select([rank.link], [], [], _TICK)
        # Time in which this process did not run, as in a suspended job, is nobody's fault.
        elapsed, ticked = min(time.monotonic() - ticked, 1), time.monotonic()
        is_alive = os.getppid() == pid
        rank.receive(0)
        is_alive &= not rank.is_closed
        if not (own := rank.status):
            continue
        own.counts, own.gone = dict(zip(own.counts, counts, strict=False)), False
        own.frozen = _is_frozen(pid)
        ranks = peers.hear(elapsed) | {own.rank: own}
        state = [(it.run, it.counts, it.frozen) for it in ranks.values()]
        still, progress = (still + elapsed) * (state == progress), state
        if len(ranks) == 1 and sum(own.counts.values()) > 1 and alone < _DOUBT:
            alone += elapsed
            if alone >= _DOUBT:
                _say(f"WARNING: The watchdogs cannot meet at {_endpoints()[-1]}. A fault may hang.")

        verdict = verdict or next((it.verdict for it in ranks.values() if it.verdict), None)
        decides = peers.is_last or any(it.gone or it.silence > _DOUBT for it in ranks.values())
        cause = _first_cause(ranks, own.timeout, still) if decides and not verdict else None
        suspected = suspected + elapsed if cause else 0
        if cause and (suspected > _SETTLE or not is_alive):
            named, what = ranks[cause[0]], cause[1]
            text = f"Rank {named.rank} on {named.host} {what}. Its log is {named.log}."
            verdict = named.rank, text
        own.verdict = verdict
        peers.tell(own)

        if verdict and not ending and (own.running or own.error):
            _announce(own, verdict, rank, pid if is_alive else None)
            ending = ticked + _GRACE
        elif ending and ticked > ending and os.getppid() == pid:
            os.kill(pid, signal.SIGKILL)
    peers.leave()


def _first_cause(ranks: dict[int, _Status], timeout: float, still: float) -> Cause | None:
    """`still` is the time since any rank entered a collective."""
    waiting, late = _waits(ranks)
    running = [it for it in ranks.values() if it.running]
    working = [it for it in running if not it.error]
    is_overdue = 0 < timeout < still and not all(it.frozen for it in working)
    has_errors = len(working) < len(running)  # Gloo raises them for a peer that it has lost.
    patience = max(min(timeout, _LOST), _DOUBT) if timeout else math.inf
    for it in working:
        if it.gone:
            return it.rank, "was killed or has crashed, perhaps for lack of memory"
    for it in working if len(running) > 1 else ():
        if it.silence > (_DOUBT if has_errors or (is_overdue and late) else patience):
            return it.rank, f"has been silent for {it.silence:.0f} s: its host or link is down"
        if it.frozen and (has_errors or is_overdue):
            return it.rank, "is frozen, as by SIGSTOP"
    runs = {it.run for it in working}
    for it in sorted(ranks.values(), key=lambda it: it.rank in waiting):
        is_out, waiter = it.gone or it.silence > patience, late.get(it.rank)
        is_missed = waiter and (is_out or (it.error and waiter.run == it.run))
        has_quit = is_out and it.error and it.run in runs and (it.failed or it.silence > _TO_STOP)
        if is_missed or has_quit:
            return it.rank, f"ended with {it.error}" if it.error else "ended before the others"
    stalled = sorted(late.keys() - waiting or late)
    if is_overdue and stalled and all(_is_in_run(ranks[it], late[it].run) for it in stalled):
        others = f", like rank {channel_of(stalled[1:9])}" if stalled[1:] else ""
        limit = f"{timeout:g} s (trainer.parallel.timeout)"
        return stalled[0], f"has stalled{others}: it kept the others waiting for over {limit}"
    return None


def _is_in_run(status: _Status, run: int) -> bool:
    """If not, it is busy with the last run's export, or with the script's own work."""
    return status.running and status.run == run


def _waits(ranks: dict[int, _Status]) -> tuple[set[int], dict[int, _Status]]:
    """The ranks that wait for another; and the ranks that are waited for, each with a waiter."""
    waiting: set[int] = set()
    late: dict[int, _Status] = {}
    for channel in {channel for it in ranks.values() for channel in it.counts}:
        members = [ranks[it] for it in map(int, re.split("[,>]", channel)) if it in ranks]
        counts = {it.rank: it.counts.get(channel, 0) for it in members}
        least = min(counts.values(), default=0)
        if ahead := [it.rank for it in members if it.running and counts[it.rank] > least]:
            first = max(ahead, key=counts.__getitem__)
            waiting |= set(ahead)
            late |= {it: ranks[first] for it in counts if counts[it] < counts[first]}
    return waiting, late


def _announce(own: _Status, verdict: Cause, rank: _Line, pid: int | None) -> None:
    named, text = verdict
    if named != own.rank or not own.error:  # Or it is about to print that error itself.
        advice = "To go on from what was saved, launch again with --resume." * own.resumable
        _say(f"ERROR: {text} All ranks stop. {advice}".strip())
    with suppress(OSError):
        if pid and named == own.rank and not own.error:
            os.kill(pid, signal.SIGURG)  # It prints where it is stuck.
        rank.link.send(b"0" if named == own.rank else b"1")


def _is_frozen(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
    return False


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"\n{text}\n".encode(errors="replace"))
