from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnseg import AttnsegError
from attnseg.inference.files.jobs import (
    PredictionJob,
    deduplicate_output_names,
    group_band_files,
    select_listed_jobs,
)

COLLIDING_PATHS = st.from_regex(r"(/([xy]|\.\.)){0,3}/[aA](\.jpg)?\.(jpg|png)", fullmatch=True)
JOBS = [PredictionJob(Path(f"/d/x/{stem}.jpg"), Path("x", stem)) for stem in ("a 1", "b", "c")]


def get_output_names(*paths):
    jobs = [PredictionJob(Path(path), Path(Path(path).stem)) for path in paths]
    return [str(job.name) for job in deduplicate_output_names(jobs)]


def test_colliding_names_get_a_directory_an_extension_or_a_number():
    assert get_output_names("/d/x/a.jpg", "/d/y/a.jpg", "/d/x/b.jpg") == ["x/a", "y/a", "b"]
    assert get_output_names("/d/a.jpg", "/d/a.png", "/d/A.png") == ["a.jpg", "a.png", "A.png-2"]


@given(st.sets(COLLIDING_PATHS, min_size=1))
def test_output_names_are_unique_and_inside_the_output_directory(paths):
    names = get_output_names(*paths)
    assert len({name.lower() for name in names}) == len(paths)
    assert not any(name.startswith("/") or ".." in name for name in names)


def test_band_files_are_grouped_only_for_a_model_trained_on_band_files():
    stems = ("a_0001", "a_0000", "b")
    jobs = [PredictionJob(Path(f"d/{stem}.png"), Path(stem)) for stem in stems]
    assert group_band_files(jobs, 1) == jobs
    grouped_job = PredictionJob(jobs[1].image, Path("a"), (jobs[0].image,))
    assert group_band_files(jobs, 2) == [grouped_job, jobs[2]]


@pytest.mark.parametrize(
    "text",
    [
        "a 1\nb\n",
        "\ufeffA 1.JPG\r\n\r\nx/b\r\n",
        '"a 1.jpg",a.png\n,\nb.jpg;b.png',
        "/d/x/a 1.jpg\n.\\x\\b.jpg b.png",
    ],
)
def test_list_file_selects_the_same_images_in_any_notation(tmp_path, text):
    path = tmp_path / "list.txt"
    path.write_text(text)
    assert select_listed_jobs(JOBS, path) == JOBS[:2]


@pytest.mark.parametrize(
    ("text", "message"), [("Test images\nb", "'Test images'.*header"), ("\n", "is empty")]
)
def test_invalid_list_file_is_rejected(tmp_path, text, message):
    path = tmp_path / "list.txt"
    path.write_text(text)
    with pytest.raises(AttnsegError, match=message):
        select_listed_jobs(JOBS, path)
