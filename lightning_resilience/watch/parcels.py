"""Values too large for one message to the store."""

import zlib

from lightning_resilience.watch.board import Board

_PART_BYTES = 2**22  # the store takes at most twice that


def send_parcel(board: Board, key: str, label: str, data: bytes) -> None:
    """Takes the place of the last parcel under `key`, so the store does not grow."""
    assert board.store is not None
    parts = [data[start : start + _PART_BYTES] for start in range(0, len(data), _PART_BYTES)] or [b""]
    for index, part in enumerate(parts[1:], 1):
        board.store.put(board.store_key(f"{key}.part{index}"), part)
    board.store.put(board.store_key(key), f"{label} {len(parts)} {zlib.crc32(data)}\n".encode() + parts[0])


def receive_parcel(board: Board, key: str, label: str) -> bytes | None:
    """None unless the parcel with that label is there, whole."""
    assert board.store is not None
    first = board.store.get_large(board.store_key(key))
    header, _, data = (first or b"").partition(b"\n")
    if not header.startswith(f"{label} ".encode()):
        return None
    count, checksum = map(int, header.split()[-2:])
    rest = [board.store.get_large(board.store_key(f"{key}.part{index}")) or b"" for index in range(1, count)]
    data = b"".join([data, *rest])
    return data if zlib.crc32(data) == checksum else None
