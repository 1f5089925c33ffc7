"""Sends the primary user's pose and gaze over UDP, to opentrack or as Open Sound Control (OSC)."""

import socket
import struct
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np
from pythonosc.osc_message_builder import build_msg

from gazecaps.app.errors import OptionError, OutputError
from gazecaps.app.geometry import rotation_to_angles
from gazecaps.app.results import Face, Result

_PIVOT_HEAD_MM = np.array([0.0, 50.0, 90.0])
"""The neck's pivot, relative to the eyes. A pure head rotation does not translate it."""
_MM_PER_OPENTRACK_UNIT = (10, -10, 10)
"""opentrack uses centimetres, with y up."""


def parse_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT into a host and a port, or raise OptionError.

    >>> parse_address("localhost:4242"), parse_address("[::1]:9000")
    (('localhost', 4242), ('::1', 9000))
    """
    with suppress(ValueError):
        parts = urlsplit(f"//{address.strip()}")
        if parts.hostname and parts.port and not (parts.path or parts.username):
            return parts.hostname, parts.port
    raise OptionError(f"An address must be HOST:PORT, such as 127.0.0.1:4242, got {address!r}.")


class _UdpSender:
    """A UDP socket with a fixed destination."""

    def __init__(self, address: str) -> None:
        try:
            candidates = socket.getaddrinfo(*parse_address(address), type=socket.SOCK_DGRAM)
        except (OSError, UnicodeError) as error:
            raise OutputError(f"Cannot resolve the host name in {address!r}.") from error
        # `localhost` may resolve to ::1 first, but most receivers listen only on IPv4.
        ipv4_candidates = [candidate for candidate in candidates if candidate[0] == socket.AF_INET]
        family, _, _, _, destination = (ipv4_candidates or candidates)[0]
        self._destination = destination
        self._socket = socket.socket(family, socket.SOCK_DGRAM)

    def _send_packet(self, packet: bytes) -> None:
        with suppress(OSError):  # A network outage must not end a recording.
            self._socket.sendto(packet, self._destination)

    def close(self) -> None:
        self._socket.close()


class OpenTrackWriter(_UdpSender):
    """Sends poses to opentrack's "UDP over network" input, with its webcam tracker's signs."""

    def __init__(self, address: str, gaze_weight: float) -> None:
        """Open a socket to `address`. Sent angles are head + `gaze_weight` * eye-in-head angles."""
        super().__init__(address)
        self._gaze_weight = gaze_weight
        self._eye_in_head_deg = np.zeros(2)
        """Yaw and pitch. They keep their last values during a blink."""

    def write(self, result: Result) -> None:
        if (face := result.primary) is None:
            return
        pitch_deg, yaw_deg, roll_deg = _compute_head_angles_deg(face)
        if gaze := face.smoothed().gaze:
            self._eye_in_head_deg = np.array([gaze.yaw_deg - yaw_deg, gaze.pitch_deg - pitch_deg])
        pivot_cam_mm = face.origin_cam_mm + face.cam_from_head @ _PIVOT_HEAD_MM
        position_cm = pivot_cam_mm / _MM_PER_OPENTRACK_UNIT
        view_angles_deg = (yaw_deg, pitch_deg) + self._gaze_weight * self._eye_in_head_deg
        self._send_packet(struct.pack("<6d", *position_cm, *view_angles_deg, roll_deg))


class OscWriter(_UdpSender):
    """Sends one OSC message under /gazecaps/ for each value that is known."""

    def write(self, result: Result) -> None:
        face = result.primary
        self._send_message("present", int(face is not None))
        if face:
            self._send_face(face)
        for text in result.markers:
            self._send_message("marker", text.encode(errors="backslashreplace").decode())

    def _send_face(self, face: Face) -> None:
        self._send_message("head", *_compute_head_angles_deg(face), *face.origin_cam_mm.tolist())
        self._send_message("blink", int(face.blink))
        if gaze := face.gaze:
            self._send_message("gaze", gaze.pitch_deg, gaze.yaw_deg, gaze.confidence)
        if face.screen and (point_px := face.screen_px) is not None:
            self._send_message("screen", *(point_px / face.screen.size_px).tolist())

    def _send_message(self, name: str, *values: float | str) -> None:
        self._send_packet(build_msg(f"/gazecaps/{name}", list(values)).dgram)


def _compute_head_angles_deg(face: Face) -> list[float]:
    """Return the head's pitch, yaw and roll."""
    return np.degrees(rotation_to_angles(face.cam_from_head)).tolist()
