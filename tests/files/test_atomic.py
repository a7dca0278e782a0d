import os
import subprocess
import threading

import pytest
from support.commands import VEDUTA_COMMAND
from veduta.files.atomic import acquire_lock, get_lock_path


def test_acquire_lock_serialises_writers_and_removes_its_file(tmp_path):
    (counter_path := tmp_path / "total").write_text("0")

    def increment_counter():
        for _ in range(25):
            with acquire_lock(counter_path, lambda: None):
                counter_path.write_text(str(int(counter_path.read_text()) + 1))

    writers = [threading.Thread(target=increment_counter) for _ in range(4)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert (counter_path.read_text(), list(tmp_path.iterdir())) == ("100", [counter_path])


@pytest.mark.parametrize("command", ["train", "predict", "index"])
def test_second_run_waits_for_the_lock_and_rejects_the_new_output(command, stripes, tmp_path):
    with acquire_lock(output := tmp_path / "out", lambda: None):
        arguments = [*VEDUTA_COMMAND, command, stripes, "-o", output]
        process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
        assert any("Waiting for another run" in line for line in process.stderr)
        output.write_text("the first run's")
    assert "exists" in process.communicate()[1]
    assert (process.returncode, output.read_text()) == (1, "the first run's")


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="needs root, to change an owner")
def test_leftover_lock_of_another_account_is_acquired(tmp_path):
    tmp_path.chmod(0o1777)
    (lock_path := get_lock_path(output := tmp_path / "out.csv")).touch()
    os.chown(lock_path, 1234, 1234)
    with acquire_lock(output, lambda: pytest.fail("waited for a leftover lock")):
        pass
    assert not lock_path.exists()


def test_link_and_target_share_one_lock(tmp_path):
    (link := tmp_path / "link.csv").symlink_to(target := tmp_path / "target.csv")
    assert get_lock_path(link) == get_lock_path(target)
