"""The elements of a Matroska file, for what PyAV does not expose: their integrity, and Windows audio codecs."""

import io
import struct
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

SEGMENT, CLUSTER, TRACKS, TRACK_ENTRY = 0x18538067, 0x1F43B675, 0x1654AE6B, 0xAE
CODEC_ID, CODEC_PRIVATE = 0x86, 0x63A2
MASTER_ELEMENTS = (SEGMENT, CLUSTER, TRACKS, TRACK_ENTRY)  # those whose children are listed
ACM_CODEC_ID, PCM_CODEC_ID = b"A_MS/ACM", b"A_PCM/INT/LIT"
G711_FORMAT_TAGS = {"pcm_alaw": 6, "pcm_mulaw": 7}


class Element(NamedTuple):
    """An element's ID and byte offsets. The ID is 0 for an invalid header, and `end` is None for an unknown size."""

    id: int
    start: int
    payload_start: int
    end: int | None


def list_elements(file: BinaryIO) -> Iterator[Element]:
    """Yield the elements in file order, up to the end of the segment or the first invalid header."""
    start, limit = 0, file.seek(0, io.SEEK_END)
    while start < limit:
        file.seek(start)
        header = file.read(12).ljust(12, b"\0")
        id_length = 9 - header[0].bit_length()
        if id_length > 4 or not header[id_length]:
            yield Element(0, start, start, None)
            return
        size_length = 9 - header[id_length].bit_length()
        size = int.from_bytes(header[id_length : id_length + size_length]) % 128**size_length
        payload_start = start + id_length + size_length
        end = None if size == 128**size_length - 1 else payload_start + size
        element = Element(int.from_bytes(header[:id_length]), start, payload_start, end)
        yield element
        if element.id == SEGMENT and end is not None:
            limit = min(limit, end)
        start = payload_start if element.id in MASTER_ELEMENTS or end is None else end


def find_wave_format(path: Path, stream: Any) -> bytes | None:
    """Return the WAVEFORMATEX that Matroska needs to store an audio `stream` of `path` as A_MS/ACM, or None."""
    if stream.container.format.name.startswith("matroska"):
        with path.open("rb") as file:
            tracks = _list_track_codecs(file)
            if stream.index < len(tracks):
                codec = {element.id: _read_payload(file, element) for element in tracks[stream.index].values()}
                if codec.get(CODEC_ID, b"").rstrip(b"\0") == ACM_CODEC_ID:
                    return codec.get(CODEC_PRIVATE)
    if format_tag := G711_FORMAT_TAGS.get(stream.name):
        sample_rate, channel_count = stream.codec_context.sample_rate, stream.codec_context.channels
        byte_rate = sample_rate * channel_count
        return struct.pack("<HHIIHHH", format_tag, channel_count, sample_rate, byte_rate, channel_count, 8, 0)
    return None


def relabel_acm_tracks(path: Path) -> None:
    """Set the codec ID of each PCM track that has a WAVEFORMATEX as its private data to A_MS/ACM, in place.

    PyAV adds only Matroska's native codecs, so G.711 and ADPCM packets are muxed unchanged into such a track.
    """
    with path.open("r+b") as file:
        for track in _list_track_codecs(file):
            if CODEC_PRIVATE in track and _read_payload(file, track[CODEC_ID]) == PCM_CODEC_ID:
                file.seek(track[CODEC_ID].payload_start)
                file.write(ACM_CODEC_ID.ljust(len(PCM_CODEC_ID), b"\0"))


def _list_track_codecs(file: BinaryIO) -> list[dict[int, Element]]:
    tracks: list[dict[int, Element]] = []
    for element in takewhile(lambda element: element.id != CLUSTER, list_elements(file)):
        if element.id == TRACK_ENTRY:
            tracks.append({})
        elif tracks and element.id in (CODEC_ID, CODEC_PRIVATE):
            tracks[-1][element.id] = element
    return tracks


def _read_payload(file: BinaryIO, element: Element) -> bytes:
    file.seek(element.payload_start)
    return file.read((element.end or element.payload_start) - element.payload_start)
