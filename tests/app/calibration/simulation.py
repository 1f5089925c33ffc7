"""A simulated person at a laptop, for calibration tests that run no network."""

import numpy as np

from gazecaps.app.calibration.angle_correction import normalise_angles
from gazecaps.app.calibration.fitting import CalibrationContext, fit_profile
from gazecaps.app.calibration.profile import Display
from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.calibration.screen_fit import ScreenPrior
from gazecaps.app.geometry import angles_to_direction, angles_to_rotation, compute_angle_between_deg
from gazecaps.app.geometry.camera import CalibratedLens, FieldOfView
from gazecaps.app.geometry.head import Head
from gazecaps.app.results import EyeView, Face, Gaze

SCREEN_PX = (1920, 1080)
SCREEN_MM = (380.0, 214.0)
EYES_CAM_MM = np.array([10.0, 30, 580])
GRID_PX = np.array([(x, y) for x in (0.05, 0.35, 0.65, 0.95) for y in (0.05, 0.5, 0.95)])
GRID_PX *= SCREEN_PX
LAPTOP_SCREEN = ScreenPrior(SCREEN_PX, SCREEN_MM).build_screen()


class StubEstimator:
    """An estimator whose features are a few pixels of the eye image."""

    fingerprint = "simulated"

    def predict_from_crops(self, eye_images, head_rad):
        return None, eye_images[:, 24, 8::16, 0].astype(np.float32)


def simulate_face(
    gaze_px,
    screen=LAPTOP_SCREEN,
    eyes_cam_mm=EYES_CAM_MM,
    bias_deg=(3, -2),
    rng=None,
    droop_deg=0,
    head_pitch_rad=0.0,
):
    """Return a face that looks at `gaze_px`, with noise if `rng` is given.

    An eyelid droop darkens the eye image, and lowers the estimated pitch by `droop_deg`.
    """
    direction_cam = screen.pixels_to_cam_mm(gaze_px) - eyes_cam_mm
    cam_from_head = angles_to_rotation(head_pitch_rad, 0.0, 0.0)
    norm_from_cam, angles_rad = normalise_angles(direction_cam, eyes_cam_mm, cam_from_head)
    noise_deg = rng.normal(0, 0.7, 2) if rng else np.zeros(2)
    gaze_rad = angles_rad[:2] + np.radians(bias_deg + noise_deg - (droop_deg, 0))
    gaze = Gaze(angles_to_direction(*gaze_rad) @ norm_from_cam, 4.0)

    image = np.full((48, 112, 3), 128 - 10 * droop_deg, np.uint8)
    _, (features,) = StubEstimator().predict_from_crops(image[None], None)
    view = EyeView(image, norm_from_cam, angles_rad[2:], features)
    both_eyes_mm = np.array([eyes_cam_mm] * 2)
    head = Head(cam_from_head, both_eyes_mm, np.zeros(3))
    return Face(0, head, None, both_eyes_mm, 1, False, gaze, view=view)


def build_samples(faces, targets_px, is_click=False):
    """Return samples in which each face is a separate segment."""
    return CalibrationSamples.from_faces(faces, targets_px, np.arange(len(faces)), is_click)


def simulate_samples(targets_px, gaze_px=None, **face_options):
    """Return a sample for each target. The person looks at `gaze_px`, by default the targets."""
    gaze_px = targets_px if gaze_px is None else gaze_px
    faces = [simulate_face(point_px, **face_options) for point_px in gaze_px]
    return build_samples(faces, targets_px)


def build_context(name="", size_mm=SCREEN_MM, camera_at="top"):
    lens = CalibratedLens(FieldOfView().build_camera(640, 480), (640, 480))
    return CalibrationContext(name, "", lens, Display("", SCREEN_PX, size_mm), camera_at)


def fit_simulated_profile(samples, size_mm=SCREEN_MM, camera_at="top"):
    return fit_profile(samples, build_context("", size_mm, camera_at), StubEstimator()).profile


def measure_error_deg(profile, screen=LAPTOP_SCREEN, eyes_cam_mm=EYES_CAM_MM, **face_options):
    """Return the mean angular error of the screen points of `profile` over the grid."""
    faces = [simulate_face(point_px, screen, eyes_cam_mm, **face_options) for point_px in GRID_PX]
    estimated_px = np.array([profile.correct_face(face).screen_px for face in faces])
    estimated_cam = screen.pixels_to_cam_mm(estimated_px) - eyes_cam_mm
    expected_cam = screen.pixels_to_cam_mm(GRID_PX) - eyes_cam_mm
    return compute_angle_between_deg(estimated_cam, expected_cam).mean()
