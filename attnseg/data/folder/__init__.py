"""The `folder` data set: infers the layout, classes and splits of a user's directory.

The entry point is `scan.scan_dataset`, which runs these stages:

1. List the samples, with a reader from `attnseg.data.formats` (`pairing`, `class_lists`).
2. Read the splits that the user defined (`splits`, `split_lists`).
3. Decode every image and mask (`statistics`).
4. Generate a validation split if there is none (`holdout`, `near_duplicates`).
5. Determine the label schema, and validate the masks against it (`label_checks`).
"""
