"""Groups of photos that would leak across a held-out split: duplicates and bursts.

A duplicate is the same file, or the same image resized or recompressed. A burst is a set of shots,
crops or mirrored copies of one view. The crate `veduta-fingerprint` defines and finds both.

A grouping is an array of group IDs, in which each item's ID is the index of its group's first item.
"""

from collections.abc import Hashable, Iterable

import numpy as np

from veduta import _native
from veduta.runtime.arrays import IndexArray, UInt8Array


def group_duplicates(digests: UInt8Array, fingerprints: UInt8Array) -> IndexArray:
    """Return the group IDs of exact and near duplicates. Both arrays have one row per photo."""
    group_ids = _native.find_near_duplicates(fingerprints)
    return merge_groups_by_key(group_ids, map(bytes, digests))


def group_bursts(thumbnails: UInt8Array, labels: IndexArray) -> IndexArray:
    """Return the group IDs of bursts.

    A view whose label varies is a fixed camera's, and is not grouped: the view does not predict the
    label, so its photos can test one another. One deviating label counts as a labelling error.
    """
    indices = np.arange(len(labels))
    view_ids = merge_groups(indices, *_native.find_same_views(thumbnails).T)
    (pair_view_ids, _), pair_counts = np.unique([view_ids, labels], axis=1, return_counts=True)
    majority_counts = np.zeros(len(labels), np.intp)
    np.maximum.at(majority_counts, pair_view_ids, pair_counts)
    minority_counts = np.bincount(view_ids, minlength=len(labels)) - majority_counts
    return np.where(minority_counts[view_ids] > 1, indices, view_ids)


def group_by_key(keys: Iterable[Hashable]) -> IndexArray:
    """Return the group IDs of equal `keys`: for each, the index of its first occurrence."""
    group_ids: dict[Hashable, int] = {}
    return np.fromiter(
        (group_ids.setdefault(key, index) for index, key in enumerate(keys)), np.intp
    )


def merge_groups(group_ids: IndexArray, left: IndexArray, right: IndexArray) -> IndexArray:
    """Return `group_ids` with the groups of items `left[i]` and `right[i]` merged, for every i."""
    group_ids = group_ids.copy()
    while (is_separate := group_ids[left] != group_ids[right]).any():
        left, right = group_ids[left[is_separate]], group_ids[right[is_separate]]
        np.minimum.at(group_ids, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(parent_ids := group_ids[group_ids], group_ids):
            group_ids = parent_ids
    return group_ids


def merge_groups_by_key(group_ids: IndexArray, keys: Iterable[Hashable]) -> IndexArray:
    """Return `group_ids` with the groups of items that have equal `keys` merged."""
    return merge_groups(group_ids, np.arange(len(group_ids)), group_by_key(keys))
