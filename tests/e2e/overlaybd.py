"""Images in overlaybd's format, written from its specification and with none of the server's code."""

import struct
import subprocess

from images import digest

SECTOR, PAGE, BLOCK = 512, 4096, 32 << 10
LSMT = bytes.fromhex("4C534D5400010200657E63D29444084CA2D2C8EC4FCFAE8A")
ZFILE = b"ZFile\0\1\0tuji.yyf@Alibaba"
TABLE = list(range(256))
for _ in range(8):
    TABLE = [value >> 1 ^ 0x82F63B78 * (value & 1) for value in TABLE]


def crc(value, content):
    for byte in content:
        value = TABLE[(value ^ byte) & 255] ^ value >> 8
    return value


def lsmt(disk, below):
    """The pages of `disk` that differ from those of `below`."""

    def frame(flags, index_at=0, entries=0):
        return (LSMT + struct.pack("<IIQQQ", 390, flags, index_at, entries, len(disk))).ljust(PAGE, b"\0")

    changed = [at for at in range(0, len(disk), PAGE) if disk[at : at + PAGE] != below[at : at + PAGE]]
    index = b"".join(
        struct.pack("<QQ", at // SECTOR | 8 << 50, 8 * place) for place, at in enumerate(changed, 1)
    )
    data = frame(7) + b"".join(disk[at : at + PAGE] for at in changed)
    return data + index + frame(6, len(data), len(changed))


def zstd_zfile(plain):
    def frame(flags, table_at=0, table=b""):
        fields = struct.pack(
            "<QQQQI4xIB11xB", flags, table_at, len(table) // 4, len(plain), crc(0, table), BLOCK, 2, 1
        )
        unsummed = (ZFILE + struct.pack("<II", 96, 0) + fields).ljust(SECTOR, b"\0")
        return unsummed[:28] + struct.pack("<I", crc(0, unsummed)) + unsummed[32:]

    blocks = [
        subprocess.check_output(["zstd", "-c"], input=plain[at : at + BLOCK])
        for at in range(0, len(plain), BLOCK)
    ]
    blocks = [block + struct.pack("<I", crc(100007, block)) for block in blocks]
    table, data = b"".join(struct.pack("<I", len(block)) for block in blocks), frame(0x13) + b"".join(blocks)
    return data + table + frame(0x16, len(data), table)


def annotations(blob):
    prefix = "containerd.io/snapshot/overlaybd"
    return {f"{prefix}/blob-digest": digest(blob), f"{prefix}/blob-size": str(len(blob))}
