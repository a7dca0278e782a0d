from dataclasses import replace

import numpy as np
import pytest
import veduta
from support.patterns import generate_patterns
from veduta.backbones.cache import load_backbone
from veduta.encoders.concepts.quadtree import ConceptTreeSettings
from veduta.encoders.fisher import COLOURS
from veduta.encoders.pooling import MeanPoolingSettings
from veduta.features.extractor import FeatureExtractor
from veduta.features.fitting import fit_extractor
from veduta.features.preprocessing import PhotoLoader
from veduta.features.sampling import load_sample
from veduta.images.sources import PhotoSource
from veduta.runtime.parallel import ExecutionContext

FISHER = replace(COLOURS, n_components=2, n_dimensions=8)
TREE = ConceptTreeSettings(2)


def load_pattern_sample(backbone=None):
    loader = PhotoLoader.from_backbone(veduta.Preprocessing(area=96 * 96, levels=2), backbone)
    source = PhotoSource.from_collection(generate_patterns(3)[0])
    return load_sample(source, loader, ExecutionContext(1), np.random.default_rng(0))


def assert_same_encoders(extractor, encoders):
    expected = FeatureExtractor.from_encoders(extractor.loader, encoders)
    np.testing.assert_equal(extractor.to_fields(), expected.to_fields())


@pytest.mark.parametrize("is_shared", [True, False])
def test_fit_extractor_draws_from_a_shared_generator_or_one_per_encoder(is_shared):
    sample, rng = load_pattern_sample(), np.random.default_rng(1)
    extractor = fit_extractor([FISHER, FISHER], sample, rng if is_shared else rng.spawn(2))
    rng = np.random.default_rng(1)
    rngs = [rng, rng] if is_shared else rng.spawn(2)
    assert_same_encoders(extractor, [FISHER.fit_encoder(sample, rng) for rng in rngs])


def test_fit_extractor_limits_a_tree_to_max_photos_and_appends_fitted_encoders():
    sample = load_pattern_sample()
    tree = TREE.fit_encoder(sample.take_first(4), np.random.default_rng(1))
    fisher = FISHER.fit_encoder(sample, np.random.default_rng(2))
    extractor = fit_extractor(
        [replace(TREE, max_photos=4)], sample, np.random.default_rng(1), fitted_encoders=[fisher]
    )
    assert_same_encoders(extractor, [tree, fisher])
    assert extractor.recover_backbone() is None


def test_fit_extractor_binds_network_cells_to_a_recoverable_backbone(siglip_directory):
    backbone = load_backbone(siglip_directory)
    sample, settings = load_pattern_sample(backbone), MeanPoolingSettings(veduta.NetworkCells())
    extractor = fit_extractor(
        [FISHER, settings], sample, np.random.default_rng(1), backbone=backbone
    )
    encoder_types = [encoder.settings["$type"] for encoder in extractor.encoders]
    assert encoder_types == ["fisher vectors", "attention pooling"]
    recovered = extractor.recover_backbone()
    assert recovered.record == backbone.record
    assert recovered.input_size == backbone.input_size
    np.testing.assert_equal(recovered.pooling, backbone.pooling)
