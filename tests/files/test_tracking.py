from hypothesis import given
from hypothesis import strategies as st
from veduta.files.tracking import FileChanges, TrackedFile, compare_files

PATHS = st.sampled_from("abcde")
CONTENT_KEYS = st.sampled_from([None, 1, 2, 3])


def compare_by_brute_force(recorded, current):
    def has_same_content(old, new):
        return old.content_key is not None and old.content_key == new.content_key

    same_paths = {
        i: j
        for i, old in enumerate(recorded)
        for j, new in enumerate(current)
        if old.path == new.path
    }
    unchanged = {i: j for i, j in same_paths.items() if has_same_content(recorded[i], current[j])}
    moved = {}
    for j, new in enumerate(current):
        for i, old in enumerate(recorded):
            matches = unchanged | moved
            if i not in matches and j not in matches.values() and has_same_content(old, new):
                moved[i] = j
    modified = {i: j for i, j in same_paths.items() if i not in unchanged | moved}
    matches = unchanged | moved | modified
    deleted = [i for i in range(len(recorded)) if i not in matches]
    added = [j for j in range(len(current)) if j not in matches.values()]
    return FileChanges(unchanged, modified, moved, deleted, [], added)


@given(st.lists(st.builds(TrackedFile, PATHS, CONTENT_KEYS)), st.dictionaries(PATHS, CONTENT_KEYS))
def test_compare_files_matches_brute_force(recorded, keys_by_path):
    current = list(map(TrackedFile._make, keys_by_path.items()))
    assert compare_files(recorded, current) == compare_by_brute_force(recorded, current)


def test_compare_files_detects_swapped_files():
    recorded = [TrackedFile("a", 1), TrackedFile("b", 2)]
    current = [TrackedFile("a", 2), TrackedFile("b", 1)]
    assert compare_files(recorded, current) == FileChanges(moved={0: 1, 1: 0})


def test_compare_files_consults_its_callbacks():
    recorded = [TrackedFile(path, 100) for path in "abcd"]
    current = [TrackedFile(path, 100) for path in "axy"]
    changes = compare_files(
        recorded,
        current,
        lambda recorded_index, current_index: current_index == 1,
        is_deleted=lambda recorded_index: recorded_index == 1,
        find_candidates=lambda current_index: [2],
    )
    assert changes == FileChanges(
        modified={0: 0}, moved={2: 1}, deleted=[1], unreachable=[3], added=[2]
    )
