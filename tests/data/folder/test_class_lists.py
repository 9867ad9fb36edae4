"""Finding and parsing class lists."""

import json

import numpy as np
import pytest

from attnseg import AttnsegError
from attnseg.data.folder.class_lists import read_class_names
from tests.folders import get_errors, make_stripes, read_labels, run_scan, write_pairs

NAMES = ["background", "fire truck", "pond"]


def read_stripe_names(root, **settings):
    names, labels = read_labels(root, **settings)
    return [names[labels["a"][0, column]] for column in (0, 16, 31)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.csv", 'name,id,description\npond,2,water\nbackground,0,x\nfire truck,1,"a, b"'),
        (
            "classes.csv",
            "Survey 2024,,\n\nID;Count;Class Name\n2;7;pond\n1;9;fire truck\n0;8;background",
        ),
        ("classes.csv", ",label,pixel_value\n0,pond,2\n1,fire truck,1\n2,background,0"),
        ("classes.csv", "sep=;\nlabel;name\n2;pond\n1;fire truck\n0;background\n;\n"),
        ("classes.csv", "class,notes\nbackground,x\nfire truck,y\npond,z"),
        ("classes.csv", "Wert;Klasse\n2;pond\n1;fire truck\n0;background"),
        (
            "classes.csv",
            "id,name,colour\n2,pond,(0,0,9)\n1,fire truck,(9,0,0)\n0,background,(0,0,0)",
        ),
        ("classes.csv", "name,id\npond,2.0\nname,id\nfire truck,1.0\nbackground,0.0"),
        (
            "classes.txt",
            "| id | name |\n|---|---|\n| 2 | pond |\n| 1 | fire truck |\n| 0 | background |",
        ),
        ("classes.txt", 'id name\n2 pond\n0 background\n1 "fire truck"'),
        ("classes.txt", "Classes of survey 7\n2: pond\n1: fire truck\n0: background"),
        ("classes.txt", "2. pond\n1. fire truck\n0. background"),
        ("classes.txt", "pond (2)\nfire truck (1)\nbackground (0)"),
        ("classes.txt", "background; fire truck; pond"),
        ("classes.txt", "Class names:\nbackground\nfire truck\npond"),
        ("class_map.tsv", "value\tname\n2\tpond\n1\tfire truck\n0\tbackground"),
        ("label2id.json", '{"pond": 2, "background": 0, "fire truck": "1"}'),
        ("classes.json", '{"classes": ["background", "fire truck", "pond"]}'),
        ("classes.yaml", "names:\n  2: pond\n  1: fire truck\n  0: background"),
    ],
)
def test_class_list_formats_map_values_to_names(tmp_path, name, text):
    (write_pairs(tmp_path) / name).write_text(text)
    assert read_stripe_names(tmp_path) == NAMES


def test_colour_channels_are_read_by_their_header(tmp_path):
    write_pairs(tmp_path, make_stripes([(0, 0, 0), (200, 0, 0), (0, 0, 200)]))
    text = "b,g,r,name\n200,0,0,pond\n0,0,200,fire truck\n0,0,0,background"
    (tmp_path / "class_dict.csv").write_text(text)
    assert read_stripe_names(tmp_path) == NAMES


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("0,background,x\n2,pond,y\n1,roof,z", "no known header"),
        ("Klasse,Wert,Notiz\nbackground,0,x\npond,2,y\nroof,1,z", "no known header"),
        ("background,other\npond,water\nroof,tiles", "no known header"),
        ("name,id,trainId\nbackground,0,0\npond,2,1\nroof,1,2", "several columns of ids"),
        ("name,pixels\nbackground,900\npond,20\nroof,40", "no ids"),
        ("name,id\nbackground,0\npond,two\nroof,1", "not an integer"),
        ("name,id\nbackground,0\npond,2,1\nroof,1", "more cells"),
        ("id,name,description", "only a header"),
        ("name,images\nbackground,2\npond,0\nroof,1", "no ids"),
        ("1,background\n2,roof\n3,pond", "has the ids 1 to 3, but the masks contain 0 to 2"),
        ("My survey\nbackground\nroof\npond", "is a title"),
        ("Survey\nSoil\nRoof\nPond", "is a title"),
        ("Survey\nbackground\nroof\npond\nroad", "is a title"),
        ("a\n" * 9000, "limit of 4,096"),
        ("a\n" + "b" * 600, "limit of 500"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_class_list_is_an_error(tmp_path, text, expected_message):
    (write_pairs(tmp_path) / "classes.csv").write_text(text)
    (error,) = run_scan(tmp_path).diagnostics.errors
    assert error.path == tmp_path / "classes.csv"
    assert expected_message in error.message


def test_table_of_images_is_not_read_as_a_class_list(tmp_path):
    (write_pairs(tmp_path) / "labels.csv").write_text("name,label\na.png,0\nb.png,1")
    assert read_labels(tmp_path)[0] == ["0", "1", "2"]


def test_a_class_without_pixels_is_reported(tmp_path):
    scan = run_scan(write_pairs(tmp_path), classes="background,roof,pond,road")
    assert "These classes have no pixels in any split: ['road']" in scan.diagnostics.notes


def test_mapping_is_sorted_by_numeric_id(tmp_path):
    names = [f"class {index}" for index in range(12)]
    path = tmp_path / "id2label.json"
    path.write_text(json.dumps({str(i): name for i, name in enumerate(names)}, sort_keys=True))
    assert read_class_names(str(path)) == names
    write_pairs(tmp_path, make_stripes(range(12)))
    actual_names, labels = read_labels(tmp_path)
    assert actual_names == names
    np.testing.assert_array_equal(labels["a"], make_stripes(range(12)))
    assert read_class_names("1=b,0=a") == ["a", "b"]
    with pytest.raises(AttnsegError, match="gaps"):
        read_class_names("0=a,2=b")


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("id2label.json", "[" * 100_000, "limit of 200 nesting levels"),
        ("id2label.json", '{"a": Infinity}', "not an integer"),
        ("classes.yaml", "[" * 100_000, "limit of 200 levels"),
    ],
    ids=["nested JSON", "Infinity", "nested YAML"],
)
def test_deep_nesting_and_infinite_ids_are_errors(tmp_path, name, text, expected_message):
    (write_pairs(tmp_path) / name).write_text(text)
    assert expected_message in get_errors(tmp_path, classes=name)[0]


def test_an_oversized_file_is_not_read(tmp_path):
    with (write_pairs(tmp_path) / "classes.txt").open("wb") as file:
        file.truncate(2**26 + 1)
    assert get_errors(tmp_path) == [
        "classes.txt exceeds the limit of 64 MiB. Split it into smaller files."
    ]


def test_conflicting_json_class_lists_are_an_error(tmp_path):
    (write_pairs(tmp_path) / "images/classes.json").write_text('["soil", "roof", "pond"]')
    (tmp_path / "masks/classes.json").write_text('["soil", "pond", "roof"]')
    assert "give different classes" in get_errors(tmp_path)[0]
