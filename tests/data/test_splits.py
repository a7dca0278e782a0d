import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from veduta.data.splits import assign_folds


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12), st.integers(0, 40)), max_size=40),
    st.integers(1, 6),
)
def test_groups_and_duplicates_stay_in_one_fold(rows, fold_count):
    labels, groups, duplicate_ids = np.array(rows, int).reshape(-1, 3).T
    rng = np.random.default_rng(0)
    folds = assign_folds(labels, groups.astype(str), duplicate_ids, fold_count, rng)
    assert folds.shape == labels.shape
    assert set(folds) <= set(range(fold_count))
    is_linked = (groups[:, None] == groups) | (duplicate_ids[:, None] == duplicate_ids)
    assert (folds[:, None] == folds)[is_linked].all()


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(1, 6))
def test_ungrouped_photos_are_spread_evenly(labels, fold_count):
    labels = np.array(labels)
    folds = assign_folds(labels, None, np.arange(len(labels)), fold_count, np.random.default_rng(0))
    for subset in [folds, *(folds[labels == label] for label in set(labels))]:
        assert np.ptp(np.bincount(subset, minlength=fold_count)) <= 1


def test_grouped_folds_are_stratified_and_determined_by_the_seed():
    groups = np.arange(600) // 10
    labels = groups % 4
    folds, same_seed_folds, other_seed_folds = (
        assign_folds(labels, groups, np.arange(600), 5, np.random.default_rng(seed))
        for seed in (0, 0, 1)
    )
    assert set(np.bincount(labels * 5 + folds)) == {30}
    assert np.array_equal(folds, same_seed_folds)
    assert not np.array_equal(folds, other_seed_folds)
