"""Precedence between stored preferences and command-line options."""

from dataclasses import replace

import pytest

from gazecaps.app.controller.preferences import Configuration, Preferences
from gazecaps.app.gaze.model_lookup import resolve_model_path
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.sources.framing import Framing

COMMAND_LINE = SessionOptions(
    model=resolve_model_path("paper"),
    lens=FieldOfView(72.5),
    framing=Framing(rotate_deg=90, mirror=True),
    eye="left",
    resolution_wh=(800, 600),
)


def edit_preferences(configuration, **values):
    displayed = configuration.build_effective_preferences()
    return configuration.apply_changes(displayed.find_changes(replace(displayed, **values)))


def test_effective_preferences_show_command_line_values():
    preferences = Configuration(Preferences(), COMMAND_LINE).build_effective_preferences()
    assert preferences == Preferences(
        model="paper", fov_deg=72.5, camera_mirrored=True, eye="left", resolution="800x600"
    )


def test_command_line_options_survive_other_edits_and_are_not_stored():
    configuration = edit_preferences(Configuration(Preferences(), COMMAND_LINE), device="cpu")
    expected = replace(COMMAND_LINE, device="cpu", default_resolution_wh=(1280, 720))
    assert configuration.build_session_options(live=True) == expected
    assert configuration.stored == Preferences(device="cpu")


def test_edited_preference_replaces_its_command_line_option():
    configuration = edit_preferences(
        Configuration(Preferences(), COMMAND_LINE), model="fast", camera_mirrored=False, eye="right"
    )
    options = configuration.build_session_options(live=True)
    assert options.model == resolve_model_path("fast")
    assert options.framing == Framing(rotate_deg=90)
    assert options.eye == "right"


@pytest.mark.parametrize("live", [True, False])
def test_camera_preferences_apply_only_to_live_sources(live):
    stored = Preferences(fov_deg=90, camera_mirrored=True, eye="right")
    options = Configuration(stored, SessionOptions()).build_session_options(live)
    assert options.lens == (FieldOfView(90) if live else None)
    assert options.framing.mirror == live
    assert options.eye == ("right" if live else None)
