"""Values too large for one message to the store."""

import zlib

from lightning_resilience.comm.control_store import ControlStore

_PART_BYTES = 2**22  # the store takes at most twice that


def send_chunked(control: ControlStore, key: str, label: str, data: bytes) -> None:
    """Takes the place of the last value under `key`, so the store does not grow."""
    assert control.store is not None
    parts = [data[start : start + _PART_BYTES] for start in range(0, len(data), _PART_BYTES)] or [b""]
    for index, part in enumerate(parts[1:], 1):
        control.store.put(control.store_key(f"{key}.part{index}"), part)
    control.store.put(control.store_key(key), f"{label} {len(parts)} {zlib.crc32(data)}\n".encode() + parts[0])


def receive_chunked(control: ControlStore, key: str, label: str) -> bytes | None:
    """None unless the value with that label is there, whole."""
    assert control.store is not None
    first = control.store.get_large(control.store_key(key))
    header, _, data = (first or b"").partition(b"\n")
    if not header.startswith(f"{label} ".encode()):
        return None
    count, checksum = map(int, header.split()[-2:])
    rest = [control.store.get_large(control.store_key(f"{key}.part{index}")) or b"" for index in range(1, count)]
    data = b"".join([data, *rest])
    return data if zlib.crc32(data) == checksum else None
