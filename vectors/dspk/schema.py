"""Expands two keywords of our own in the vectors' JSON Schemas. The golden files hold the expanded, standard schemas.

`layout` names a fixed layout. It expands to an object with that layout's fields and any `properties`, all of them
required except those listed in `optional`. `sameAs` expands to a part of a schema in `vectors/dspk/schemas/`.
"""

import json
from functools import reduce
from pathlib import Path

from servecheck.spec.dspk import layouts
from servecheck.spec.layout import Field, type_name
from servecheck.vectors.dspk.forms import TEXTS, Form, stated_fields


def spelt_out(schema: Form) -> Form:
    if "sameAs" in schema:
        name, _, pointer = schema["sameAs"].partition("#/")
        other: Form = json.loads((Path(__file__).parent / "schemas" / name).read_bytes(), object_hook=spelt_out)
        return reduce(lambda part, key: part[key], pointer.split("/"), other)
    if "layout" not in schema:
        return schema
    stated = stated_fields(getattr(layouts, schema["layout"]))
    properties = {field.name: _member(field) for field in stated} | schema.get("properties", {})
    required = [name for name in properties if name not in schema.get("optional", ())]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _member(field: Field) -> Form:
    if field.code == "s":
        return {"type": "string", "maxLength": field.length} if field.name in TEXTS else {"$ref": "#/$defs/hex"}
    one = {"$ref": f"#/$defs/{type_name(field._replace(length=1))}"}
    many = {"type": "array", "items": one, "minItems": field.length, "maxItems": field.length}
    return one if field.length == 1 else many
