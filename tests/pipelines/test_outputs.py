import errno
from unittest import mock

import pytest
from veduta.files.atomic import get_lock_path
from veduta.pipelines.outputs import hold_output_locks, lock_output, validate_outputs


def test_validate_outputs_rejects_unwritable_and_full_directories(tmp_path):
    paths = [tmp_path / "out.csv"]
    # Permissions do not restrict root, and tests often run as root.
    read_only = mock.patch("tempfile.TemporaryFile", side_effect=OSError(errno.EROFS, "Read-only"))
    with read_only, pytest.raises(OSError, match="cannot write in"):
        validate_outputs(paths, overwrite=False)
    with pytest.raises(OSError, match="MB of space is needed"):
        validate_outputs(paths, overwrite=False, byte_count=10**18)


def test_output_lock_is_reentrant_and_held_until_the_block_ends(tmp_path):
    path = tmp_path / "out.csv"
    with hold_output_locks(on_wait=lambda output: pytest.fail(f"waited for {output}")):
        validate_outputs([path], overwrite=False)
        lock_output(path)
        assert get_lock_path(path).exists()
    assert not list(tmp_path.iterdir())
