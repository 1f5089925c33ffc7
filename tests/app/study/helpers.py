from contextlib import closing

from gazecaps.app.outputs.video import VideoWriter
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import open_source
from tests.helpers import read_rows

EXAMPLE_FPS = 15
TIME_COLUMNS = ("start_s", "end_s")


def rewrite_table(path, transform_row, delimiter=","):
    """Apply `transform_row` to each row, drop falsy results, and save as a spreadsheet does."""
    rows = [row for row in map(transform_row, read_rows(path)) if row]
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    path.write_text("\r\n".join(delimiter.join(map(str, line)) for line in lines), "utf-8-sig")


def shift_row(row, offset_s):
    return row | {column: round(float(row[column]) + offset_s, 3) for column in TIME_COLUMNS}


def read_result_rows(study, table_name, participant="p1"):
    rows = read_rows(study / "results" / table_name)
    return [row for row in rows if row["participant"] == participant]


def read_result_column(study, table_name, column, participant="p1"):
    rows = read_result_rows(study, table_name, participant)
    return [float(row[column] or "nan") for row in rows]


def read_quality(study, participant="p1"):
    (row,) = read_result_rows(study, "quality.csv", participant)
    return row


def read_trial_frames(study):
    """Return the range of p1's frame indices from the first trial's start to the last one's end."""
    rows = [row for row in read_rows(study / "participants/p1/log.csv") if row["kind"] == "trial"]
    start_s = float(rows[0]["start_s"])
    end_s = float(rows[-1]["end_s"])
    return range(round(EXAMPLE_FPS * start_s), round(EXAMPLE_FPS * end_s))


def read_video_images(study):
    with open_source(str(study / "participants/p1/video.mp4")) as source:
        return [frame.image.copy() for frame in source]


def replace_video(study, images):
    """Write `images` as p1's video, losslessly so that exactly the identical ones are repeats."""
    with closing(VideoWriter(study / "participants/p1/video.mp4", 0)) as writer:
        for index, image in enumerate(images):
            writer.write(image, Frame(image, "", index, index / EXAMPLE_FPS))
