import os
import stat

import pytest
import veduta
from PIL import Image
from veduta.files.atomic import open_atomic
from veduta.files.permissions import restrict_access

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("directory_mode", "photo_mode", "expected_mode"),
    [(0o755, 0o444, 0o644), (0o755, 0o640, 0o640), (0o755, 0o600, 0o600), (0o700, 0o644, 0o600)],
)
def test_output_is_no_more_readable_than_its_source(
    directory_mode, photo_mode, expected_mode, tmp_path
):
    (directory := tmp_path / "photos").mkdir(directory_mode)
    (directory / "a.jpg").touch(photo_mode)
    (link := tmp_path / "link.jpg").symlink_to(directory / "a.jpg")
    with restrict_access([link, object()]), open_atomic(output := tmp_path / "out") as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == expected_mode
    assert get_mode(output) == expected_mode


def test_replacement_keeps_the_link_mode_and_owner(tmp_path):
    (target := tmp_path / "target").touch()
    target.chmod(0o660)
    owner = (1234, 1235) if os.geteuid() == 0 else (os.geteuid(), target.stat().st_gid)
    os.chown(target, *owner)
    (link := tmp_path / "link").symlink_to("target")
    with open_atomic(link) as file:
        file.write(b"new")
    assert link.is_symlink() and target.read_bytes() == b"new" and get_mode(target) == 0o660
    assert (target.stat().st_uid, target.stat().st_gid) == owner


def test_special_file_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"), open_atomic(pipe):
        pass
    assert pipe.is_fifo()


@pytest.mark.slow
def test_report_and_figure_of_a_private_photo_are_private(stripes_model, tmp_path):
    Image.effect_noise((128, 128), 50).save(photo := tmp_path / "a.png")
    photo.chmod(0o600)
    model = veduta.load(stripes_model)
    veduta.explanation_report(model, [photo], tmp_path / "page.html")
    model.explain(photo).save_png(tmp_path / "figure.png")
    assert set(map(get_mode, tmp_path.iterdir())) == {0o600}
