"""The record of a training that version 0.2 began still matches, whatever a store's version is."""

import json

import pytest

from tailrace import InputError
from tailrace.jobs.core.trained import claim_folder


def test_a_released_record_is_resumed_by_its_own_settings_alone(tmp_path):
    record = tmp_path / "_training.json"
    record.write_text(text := json.dumps({"format_version": 1, "latents": 64}))
    claim_folder(tmp_path, record.name, {"latents": 64}, "a folder of autoencoders")
    with pytest.raises(InputError, match=r"differently: latents \(64 there, 32 now\)\."):
        claim_folder(tmp_path, record.name, {"latents": 32}, "a folder of autoencoders")
    assert record.read_text() == text
