"""Formats a player's status for the video view and the status bar."""

from gazecaps.app.session.player import PlaybackState, Player, PlayerStatus
from gazecaps.app.sources.names import is_file_name
from gazecaps.app.sources.webcam import LOW_FPS_THRESHOLD


def format_status_message(player: Player) -> str:
    """Return the message to show over the video, or "" while it plays with a face in view."""
    status = player.status
    if status.state is PlaybackState.FAILED:
        if is_file_name(player.source_names[-1]):
            return status.error_message
        return f"{status.error_message} Trying again…"
    if player.paused:
        return "Paused"
    if player.is_stalled:
        return "No new frames are arriving. Waiting…"
    if status.state is PlaybackState.OPENING or status.result is None:
        return "Opening…"
    if status.state is PlaybackState.ENDED and not status.result.frame.still:
        return "The end. Press Space to play again."
    return "" if status.result.faces else "No face in view"


def format_performance_text(status: PlayerStatus, device_name: str) -> str:
    """Return the source's frame rate, the processing time per frame and `device_name`."""
    parts = []
    if status.source_fps and status.state is PlaybackState.PLAYING:
        frame_rate = f"{'Camera' if status.live else 'Video'} {status.source_fps:.0f} FPS"
        if status.live and status.source_fps < LOW_FPS_THRESHOLD:
            frame_rate += " (limited by the camera)"
        parts.append(frame_rate)
    if status.result:
        parts.append(f"Processing {status.processing_ms:.1f} ms")
    return " · ".join([*parts, device_name])
