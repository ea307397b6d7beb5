"""The items that pages are made of, and a page's data as its script gets it."""

import base64
import json
import re

import numpy as np

from tests.browser import HOSTILE

Z = "blocks.1.attn.hook_z"
AWKWARD = [
    HOSTILE,
    "</script><!-- <script>alert(3)</script> &amp; \\u003c",
    "a\u202eb\x07c\u200bd\r\ne",
    "👩‍👩‍👧 é 语言 שלום \ufffd.",
]
ITEMS = [
    {
        "prompt": AWKWARD[n] if n < len(AWKWARD) else f"{'ab'[n % 2] * (3 + n % 5)} number {n}",
        "label": n % 2,
        "size": None if n == 7 else n * 0.5,
        HOSTILE: HOSTILE if n % 3 else "plain",
    }
    for n in range(60)
]


def data_of(page):
    def unpacked(value):
        if "typed" not in value:
            return value
        return np.frombuffer(base64.b64decode(value["bytes"]), value["typed"].lower())

    [text] = re.findall(r'<script id="data" type="application/json">(.*?)</script>', page.html)
    return json.loads(text, object_hook=unpacked)


def texts_of(data):
    """For each item, the texts of its tokens."""
    texts = np.array(data["pieces"], object)[data["tokens"]["pieces"]]
    return [own.tolist() for own in np.split(texts, data["items"]["starts"][1:-1])]


def column_of(data, name):
    return next(column["values"] for column in data["columns"] if column["name"] == name)


def dense_code(data, index=0):
    """[the page's rows, n_latents]."""
    sae = data["saes"][index]
    code = np.zeros((len(data["rows"]), sae["n_latents"]), np.float32)
    code[np.arange(len(code)).repeat(np.diff(sae["starts"])), sae["latents"]] = sae["values"]
    return code
