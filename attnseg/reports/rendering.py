"""Renders the Jinja templates, with HTML escaping."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from attnseg.filesystem import write_output
from attnseg.labels import format_hex_colour


def write_page(path: Path, template_name: str, **template_variables: Any) -> None:
    """Render a template, and write the page atomically.

    Args:
        path: the output file.
        template_name: a file in `reports/templates`.
        **template_variables: the values that the template reads. Strings are escaped.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("attnseg.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        data_url=_encode_data_url,
        hex_colour=format_hex_colour,
        thousands="{:,}".format,
        score=lambda value: "absent" if value is None or np.isnan(value) else f"{value:.1f}",
    )
    write_output(path, environment.get_template(template_name).render(template_variables))


def _encode_data_url(image: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
