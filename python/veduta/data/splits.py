"""Stratified group folds, across which neither a site nor a duplicate can leak."""

import numpy as np
from numpy.typing import ArrayLike

from veduta.data.duplicates import merge_groups_by_key
from veduta.runtime.arrays import IndexArray


def assign_folds(
    labels: ArrayLike,
    groups: ArrayLike | None,
    duplicate_group_ids: ArrayLike,
    fold_count: int,
    rng: np.random.Generator,
) -> IndexArray:
    """Return a fold in `range(fold_count)` for each photo, spreading each class evenly.

    Photos connected by `groups` or `duplicate_group_ids` form a component, which goes to one fold.
    Components are assigned largest first, each to the fold where it adds least to
    Σ (a class's fraction in a fold)². Single photos then balance each class. With fewer components
    than folds, some folds are empty.
    """
    if fold_count < 1:
        raise ValueError(f"fold_count is {fold_count}; use at least 1")
    _, classes, class_sizes = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    components = np.arange(len(classes))
    for name, keys in (("duplicate_group_ids", duplicate_group_ids), ("groups", groups)):
        if keys is not None:
            if np.shape(keys) != classes.shape:
                raise ValueError(f"{name} has shape {np.shape(keys)} for {len(classes)} labels")
            components = merge_groups_by_key(components, np.asarray(keys).tolist())

    component_sizes = np.bincount(components)[components]
    order = np.lexsort((rng.permutation(len(components))[components], -component_sizes))
    is_single = component_sizes[order] == 1
    grouped, singles = order[~is_single], order[is_single]
    folds = np.zeros(len(classes), np.intp)
    class_counts = np.zeros((len(class_sizes), fold_count), np.intp)
    fold_sizes = np.zeros(fold_count, np.intp)

    for members in split_runs(grouped, components):
        member_classes = classes[members]
        costs = (class_counts[member_classes] / class_sizes[member_classes, None] ** 2).sum(axis=0)
        folds[members] = fold = np.lexsort((fold_sizes, costs))[0]
        np.add.at(class_counts[:, fold], member_classes, 1)
        fold_sizes[fold] += len(members)

    for members in split_runs(singles[np.argsort(classes[singles], stable=True)], classes):
        fold_order = np.argsort(fold_sizes, stable=True)
        # levels[k, f] is the class's count in fold f after k more photos. The lowest are filled.
        levels = class_counts[classes[members[0]], fold_order] + np.arange(len(members))[:, None]
        slots = np.argsort(levels, axis=None, stable=True)[: len(members)]
        folds[members] = fold_order[slots % fold_count]
        fold_sizes += np.bincount(folds[members], minlength=fold_count)
    return folds


def split_runs(indices: IndexArray, keys: IndexArray) -> list[IndexArray]:
    """Split `indices` wherever `keys[indices]` changes."""
    return np.split(indices, np.flatnonzero(np.diff(keys[indices])) + 1) if len(indices) else []
