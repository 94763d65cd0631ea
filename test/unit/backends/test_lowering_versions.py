"""A component's HLO may change only together with its graph version."""

import json

import pytest

from support import hlo_digests


def test_each_graph_version_has_its_recorded_hlo():
    recorded, now = json.loads(hlo_digests.RECORD.read_text()), hlo_digests.current()
    hlo_digests.check_versions(recorded, now)
    assert now == recorded, hlo_digests.__doc__


def test_a_new_digest_is_recorded_only_under_a_higher_version(tmp_path):
    record, before = tmp_path / "digests.json", {"dit": {"version": 2, "digest": "old"}}
    record.write_text(json.dumps(before))
    for version in (1, 2):
        with pytest.raises(ValueError, match="Raise VERSION in components/dit/"):
            hlo_digests.refresh(record, {"dit": {"version": version, "digest": "new"}})
        assert json.loads(record.read_text()) == before
    hlo_digests.refresh(record, {"dit": {"version": 3, "digest": "new"}})
    assert json.loads(record.read_text()) == {"dit": {"version": 3, "digest": "new"}}
