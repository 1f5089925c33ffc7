"""Prints the seconds per frame of MediaPipe's face mesh. Run it in MediaPipe's own environment."""

import argparse
import time
from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import mediapipe


def read_images(video_path: str, max_frame_count: int) -> Iterator[Any]:
    capture = cv2.VideoCapture(video_path)
    for _ in range(max_frame_count):
        has_frame, image = capture.read()
        if not has_frame:
            return
        yield image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video_path")
    parser.add_argument("frame_count", type=int)
    parser.add_argument("--predecoded", action="store_true", help="Exclude decoding from the time.")
    arguments = parser.parse_args()

    with mediapipe.solutions.face_mesh.FaceMesh(refine_landmarks=True) as mesh:
        mesh.process(next(read_images(arguments.video_path, 1)))  # Warm-up.
        images: Iterable[Any] = read_images(arguments.video_path, arguments.frame_count)
        if arguments.predecoded:
            images = list(images)
        frame_count = 0
        start_s = time.perf_counter()
        for image in images:
            mesh.process(cv2.cvtColor(image, cv2.COLOR_BGR2RGB))
            frame_count += 1
        print((time.perf_counter() - start_s) / frame_count)


if __name__ == "__main__":
    main()
