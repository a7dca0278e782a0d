import errno
from types import SimpleNamespace

import numpy as np
import pytest
import veduta
from support.backbone_samples import embed_sample_photo
from veduta.backbones.cache import load_backbone


def test_corrupt_cache_file_is_rebuilt(siglip_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("VEDUTA_CACHE", str(tmp_path))
    expected = embed_sample_photo(load_backbone(siglip_directory))
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:-8] + bytes(8))
    np.testing.assert_array_equal(embed_sample_photo(load_backbone(siglip_directory)), expected)


def test_invalid_weights_directory_raises(tmp_path):
    with pytest.raises(veduta.BackboneError, match=r"has no model\.safetensors"):
        load_backbone(tmp_path)
    (tmp_path / "model.safetensors").write_text("cut short")
    with pytest.raises(veduta.BackboneError, match="is damaged, or is none of mobilenet"):
        load_backbone(tmp_path)


def test_full_disk_raises_with_a_hint(siglip_directory, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("VEDUTA_CACHE", str(tmp_path))
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(veduta.BackboneError, match="free some space, or set VEDUTA_CACHE"):
        load_backbone(siglip_directory)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=5e8))
    with pytest.raises(veduta.BackboneError, match=r"needs 815 MB.*set HF_HOME"):
        load_backbone("siglip")
