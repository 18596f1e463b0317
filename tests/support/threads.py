"""Threads that stand for processes, on an engine that counts the rounds that it really carries."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import thinwire


class Board:
    def __init__(self, ranks):
        self.posts, self.barrier, self.traffic = [None] * ranks, threading.Barrier(ranks, timeout=120), ""

    @property
    def rounds(self):
        return ("v" + self.traffic).count("v^")

    def exchange(self, rank, post, direction=""):
        self.posts[rank] = post
        self.barrier.wait()
        posts = list(self.posts)
        if rank == 0:
            self.traffic += direction
        self.barrier.wait()
        return posts


class ThreadEngine(thinwire.Engine):
    def __init__(self, board, rank, names):
        self.board, names = board, board.exchange(rank, list(names))
        super().__init__(list(map(len, names)), rank, [name for own in names for name in own])

    def gather(self, messages):
        everyone = self.board.exchange(self.rank, messages, "^")
        return None if self.rank else [message for own in everyone for message in own]

    def broadcast(self, message):
        return self.board.exchange(self.rank, message, "v")[0]

    def confer(self):
        first, *others = self.board.exchange(self.rank, self.flags)
        for flags in others:
            first |= flags
        return first


class Threads(thinwire.Backend):
    def __init__(self, board, rank):
        self.board, self.rank, self.ranks = board, rank, len(board.posts)

    def make_engine(self, names):
        return ThreadEngine(self.board, self.rank, names)

    @contextmanager
    def running(self):
        try:
            yield
        except BaseException:
            self.board.barrier.abort()
            raise


def in_threads(work, ranks=3):
    """Each rank's future, and the board."""
    board = Board(ranks)
    with ThreadPoolExecutor(ranks) as pool:
        return [pool.submit(work, Threads(board, rank)) for rank in range(ranks)], board
