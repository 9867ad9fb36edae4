"""Writes random labels in every annotation format, with the variations that users' files have."""

import json
from typing import NamedTuple
from xml.sax.saxutils import quoteattr

import numpy as np
import tifffile
import yaml
from pycocotools import mask as coco_mask

from tests.files import save_image
from tests.folders import add_palette

HEIGHT = 24
WIDTH = 40
CLASS_NAMES = ["roof", "pond", "fire truck", "Straße", "a&b <c>", "tree-line"]
COLOURS = np.uint8([[0, 0, 0], [200, 0, 0], [0, 150, 30], [10, 20, 250], [250, 250, 0]])


class Scene(NamedTuple):
    """An image, and its labels as boxes."""

    stem: str
    image: np.ndarray
    boxes: list  # Disjoint `(class_index, (left, top, right, bottom))`. The background is 0.

    @property
    def labels(self):
        labels = np.zeros((HEIGHT, WIDTH), np.uint8)
        for index, (left, top, right, bottom) in self.boxes:
            labels[top:bottom, left:right] = index
        return labels


def make_scenes(rng):
    """Return the class names without the background, and scenes in which each class occurs."""
    names = rng.permutation(CLASS_NAMES)[: rng.integers(2, 5)].tolist()
    pattern = rng.choice(["scene{}", "IMG {}", "{:03}", "é.{}"])
    scenes = []
    for scene_index in range(4):
        boxes = []
        for column in range(4):
            if scene_index == 0 or rng.random() < 0.6:
                left = 10 * column + int(rng.integers(0, 3))
                top = int(rng.integers(0, 10))
                box = (left, top, left + int(rng.integers(4, 8)), top + int(rng.integers(4, 14)))
                boxes.append(((column + scene_index) % len(names) + 1, box))
        image = rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
        scenes.append(Scene(pattern.format(scene_index), image, boxes))
    return names, scenes


def choose_option(rng, *options):
    return options[rng.integers(len(options))]


def write_text(path, text, rng):
    path.parent.mkdir(parents=True, exist_ok=True)
    newline = choose_option(rng, "\n", "\r\n")
    path.write_text(choose_option(rng, "", "\ufeff") + text, newline=newline)


def get_corners(box):
    left, top, right, bottom = box
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def make_box_mask(box):
    return Scene("", None, [(1, box)]).labels


def compute_run_lengths(bits):
    """Return the run lengths of a binary vector, starting with a run of zeros."""
    changes = np.flatnonzero(np.diff(bits, prepend=0))
    return np.diff(changes, prepend=0, append=len(bits)).tolist()


def encode_brush(alpha):
    """Encode `alpha` as Label Studio's RLE bit stream, with repeated and literal runs."""
    values = np.stack([alpha // 2, alpha // 2, alpha, alpha], -1).ravel()
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    start = 0
    while start < len(values):
        length = int(np.argmax(np.append(values[start:], -1) != values[start]))
        if length > 4:
            bits += f"111{length - 1:016b}{values[start]:08b}"
        else:
            literals = values[start : start + 7]
            length = len(literals)
            bits += f"000{length - 1:03b}" + "".join(f"{value:08b}" for value in literals)
        start += length
    return np.packbits(list(map(int, bits))).tolist()


def write_class_table(root, names, values, colours, rng):
    rows = [
        {"name": name, "id": value, "colour": "#{:02x}{:02x}{:02x}".format(*colour), "notes": "x"}
        for name, value, colour in zip(["background", *names], values, colours, strict=False)
    ]
    rows = [rows[index] for index in rng.permutation(len(rows))]
    keys = ["name", "id" if len(set(values)) > 1 else "colour", *["notes"] * rng.integers(2)]
    keys = rng.permutation(keys).tolist()
    if rng.random() < 0.25:
        write_text(
            root / "classes.json",
            json.dumps([{key: row[key] for key in keys} for row in rows]),
            rng,
        )
        return
    delimiter = choose_option(rng, ",", ";", "\t", ", ")
    header = delimiter.join(map(choose_option(rng, str.upper, str.lower, str.title), keys))
    body = [delimiter.join(str(row[key]) for key in keys) for row in rows]
    title = choose_option(rng, [], ["Survey 2024"], ["Class list" + delimiter * 2, ""])
    write_text(root / "classes.csv", "\n".join([*title, header, *body, delimiter * 2]), rng)


def write_mask_directories(root, names, scenes, rng):
    style = choose_option(rng, "grey", "scaled", "palette", "colours", "tiff")
    values = np.arange(len(names) + 1, dtype=np.uint8) * (40 if style == "scaled" else 1)
    dtype = choose_option(rng, np.uint16, np.int32, np.float32)
    for scene in scenes:
        save_image(root / f"images/{scene.stem}.png", scene.image)
        mask = {"palette": add_palette(scene.labels, COLOURS), "colours": COLOURS[scene.labels]}
        path = save_image(root / f"masks/{scene.stem}.png", mask.get(style, values[scene.labels]))
        if style == "tiff":
            path.unlink()
            tifffile.imwrite(
                path.with_suffix(".tif"), scene.labels.astype(dtype), compression="lzw"
            )
    write_class_table(root, names, (values * (style != "colours")).tolist(), COLOURS, rng)


def write_voc(root, names, scenes, rng):
    is_palette = rng.random() < 0.5
    for scene in scenes:
        save_image(root / f"JPEGImages/{scene.stem}.png", scene.image)
        mask = add_palette(scene.labels, COLOURS) if is_palette else COLOURS[scene.labels]
        save_image(root / f"SegmentationClass/{scene.stem}.png", mask)
        save_image(root / f"SegmentationObject/{scene.stem}.png", scene.labels * 7)
    rows = zip(["background", *names], COLOURS, strict=False)
    lines = [f"{name}:{red},{green},{blue}::" for name, (red, green, blue) in rows]
    write_text(root / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *lines]), rng)


def write_ade20k(root, names, scenes, rng):
    for scene, split in zip(scenes, ["training"] * 3 + ["validation"], strict=True):
        save_image(root / f"images/{split}/{scene.stem}.png", scene.image)
        save_image(root / f"annotations/{split}/{scene.stem}.png", scene.labels + 1)
    rows = [f"{index}\t0.1\t9\t1\t{name}" for index, name in enumerate(["background", *names], 1)]
    write_text(root / "objectInfo150.txt", "\n".join(["Idx\tRatio\tTrain\tVal\tName", *rows]), rng)


def write_roboflow(root, names, scenes, rng):
    rows = [f"{index}, {name}" for index, name in enumerate(["background", *names])]
    for scene, split in zip(scenes, ["train"] * 3 + ["valid"], strict=True):
        save_image(root / f"{split}/{scene.stem}.png", scene.image)
        save_image(root / f"{split}/{scene.stem}_mask.png", scene.labels)
        write_text(root / split / "_classes.csv", "\n".join(["Pixel Value, Class", *rows]), rng)


def write_nnunet(root, names, scenes, rng):
    for scene, split in zip(scenes, ["Tr"] * 3 + ["Ts"], strict=True):
        save_image(root / f"images{split}/{scene.stem}_0000.png", scene.image)
        save_image(root / f"labels{split}/{scene.stem}.png", scene.labels)
    by_value = dict(enumerate(["background", *names]))
    by_name = {
        name: choose_option(rng, value, str(value), [value]) for value, name in by_value.items()
    }
    write_text(
        root / "dataset.json", json.dumps({"labels": choose_option(rng, by_value, by_name)}), rng
    )


def write_coco(root, names, scenes, rng):
    first_id = choose_option(rng, 0, 1, 50)
    prefix = choose_option(rng, "", "images/", "C:\\data\\images\\")
    images = []
    annotations = []
    for image_id, scene in enumerate(scenes):
        save_image(root / f"images/{scene.stem}.png", scene.image)
        size = choose_option(
            rng, {"height": HEIGHT, "width": WIDTH}, {"height": "24", "width": 40.0}, {}
        )
        images.append({"id": image_id, "file_name": f"{prefix}{scene.stem}.png", **size})
        for index, box in scene.boxes:
            corners = get_corners(box)
            box_mask = np.asfortranarray(make_box_mask(box))
            counts = (
                compute_run_lengths(box_mask.T.ravel()),
                coco_mask.encode(box_mask)["counts"].decode(),
            )
            segmentation = choose_option(
                rng,
                *([corners.ravel().tolist()], corners.ravel().tolist()),
                *(corners.tolist(), [corners.tolist()]),
                *({"size": [HEIGHT, WIDTH], "counts": encoding} for encoding in counts),
            )
            annotations.append(
                {
                    "id": 1,
                    "image_id": choose_option(rng, int, str, float)(image_id),
                    "category_id": choose_option(rng, int, str)(first_id + index - 1),
                    "segmentation": segmentation,
                    "bbox": choose_option(
                        rng, [], box, [*box[:2], box[2] - box[0], box[3] - box[1]]
                    ),
                }
            )
    categories = [{"id": first_id + index, "name": name} for index, name in enumerate(names)]
    content = {"images": images, "annotations": annotations, "categories": categories[::-1]}
    write_text(
        root / choose_option(rng, "result.json", "annotations/all.json"), json.dumps(content), rng
    )


def write_labelme(root, names, scenes, rng):
    is_renamed = rng.random() < 0.5
    for scene_index, scene in enumerate(scenes):
        save_image(root / f"images/{scene.stem}.png", scene.image)
        shapes = []
        for index, (left, top, right, bottom) in scene.boxes:
            corners = get_corners((left, top, right - 1, bottom - 1)).tolist()
            kind, points = choose_option(rng, ("polygon", corners), ("rectangle", corners[1::2]))
            shapes.append({"label": names[index - 1], "shape_type": kind, "points": points})
        size = choose_option(rng, {"imageHeight": HEIGHT, "imageWidth": WIDTH}, {})
        content = {"shapes": shapes, "imagePath": f"..\\images\\{scene.stem}.png", **size}
        stem = f"annotation-{scene_index}" if is_renamed else scene.stem
        write_text(root / f"json/{stem}.json", json.dumps(content), rng)


def write_yolo(root, names, scenes, rng):
    layout = choose_option(rng, "{split}/{role}", "{role}/{split}")
    delimiter = choose_option(rng, " ", "\t", ",")
    for scene, split in zip(scenes, ["train"] * 3 + ["val"], strict=True):
        save_image(
            root / layout.format(split=split, role="images") / f"{scene.stem}.png", scene.image
        )
        lines = [
            delimiter.join(
                [str(index - 1), *map("{:.6f}".format, (get_corners(box) / [WIDTH, HEIGHT]).flat)]
            )
            for index, box in scene.boxes
        ]
        path = root / layout.format(split=split, role="labels") / f"{scene.stem}.txt"
        write_text(path, "\n\n".join(lines), rng)
    if rng.random() < 0.3:
        write_text(root / "classes.txt", "\n".join(names), rng)
    else:
        content = {
            "train": "../train/images",
            "names": choose_option(rng, names, dict(enumerate(names))),
        }
        write_text(root / "data.yaml", yaml.safe_dump(content), rng)


def write_cvat(root, names, scenes, rng):
    images = []
    for scene in scenes:
        save_image(root / f"images/{scene.stem}.png", scene.image)
        shapes = []
        for index, box in scene.boxes:
            left, top, right, bottom = box
            points = ";".join(f"{x:.2f},{y:.2f}" for x, y in get_corners(box))
            width = right - left + 1  # The last column is empty.
            counts = compute_run_lengths(
                np.tile(np.arange(width) < width - 1, bottom - top).astype(int)
            )
            size = f'left="{left}" top="{top}" width="{width}" height="{bottom - top}"'
            shape = choose_option(
                rng, f'polygon points="{points}"', f'mask rle="{str(counts)[1:-1]}" {size}'
            )
            shapes.append(f"<{shape} label={quoteattr(names[index - 1])}/>")
        attributes = f'name="{scene.stem}.png" height="{HEIGHT}" width="{WIDTH}"'
        images.append(f'<image {attributes}><tag label="sunny"/>{"".join(shapes)}</image>')
    write_text(root / "annotations.xml", f"<annotations>{''.join(images)}</annotations>", rng)


def write_label_studio(root, names, scenes, rng):
    export = choose_option(rng, "json", "json-min", "png")
    tasks = []
    for task_id, scene in enumerate(scenes):
        save_image(root / f"images/{scene.stem}.png", scene.image)
        values = []
        for box_index, (index, box) in enumerate(scene.boxes):
            name = names[index - 1]
            alpha = make_box_mask(box) * np.uint8(255)
            points = (100 * get_corners(box) / [WIDTH, HEIGHT]).tolist()
            brush = {"rle": encode_brush(alpha), "brushlabels": [name]}
            values.append(choose_option(rng, brush, {"points": points, "polygonlabels": [name]}))
            if export == "png":
                annotator = choose_option(rng, "1", "first-last@my-lab.example")
                save_image(
                    root / f"task-{task_id}-annotation-9-by-{annotator}-tag-{name}-{box_index}.png",
                    alpha,
                )
        size = {"original_height": HEIGHT, "original_width": WIDTH}
        url = choose_option(rng, "/data/upload/1/0a1b2c3d-", "/data/local-files/?d=images/")
        data = {"image": url + scene.stem.replace(" ", "%20") + ".png"}
        results = [{"value": value, **size} for value in values if export == "json"]
        task = {"data": data, "annotations": [{"result": results}]}
        if export == "json-min":
            task = data | {"annotation_id": 9, "tag": [value | size for value in values]}
        tasks.append({"id": task_id, **task})
    write_text(root / "project.json", json.dumps(tasks), rng)


WRITERS = {
    "image and mask directories": write_mask_directories,
    "VOC": write_voc,
    "ADE20K": write_ade20k,
    "Roboflow masks": write_roboflow,
    "nnU-Net": write_nnunet,
    "COCO": write_coco,
    "labelme": write_labelme,
    "YOLO polygons": write_yolo,
    "CVAT XML": write_cvat,
    "Label Studio": write_label_studio,
}
