//! Traversal of decision trees whose features are differences of two bytes, for many windows in
//! lockstep.
//!
//! A single traversal is a chain of dependent loads and unpredictable branches. Here all windows
//! descend one level together without branching, so their loads overlap, and those that have
//! reached a leaf are removed every few steps. Indices are validated once, before the traversal.

use fearless_simd::dispatch;

use crate::{Result, isa, require};

/// Steps before the first compaction, which removes the windows that have reached a leaf.
const INITIAL_STEP_COUNT: usize = 8;
/// Steps between later compactions.
const STEPS_PER_COMPACTION: usize = 3;
/// The scale of the fixed-point leaf values.
const VALUE_SCALE: f32 = 32_000.0;
/// A threshold greater than any difference of two bytes.
const LEAF_THRESHOLD: i16 = 256;

/// A node of a tree.
#[derive(Debug, Clone, Copy)]
pub enum Node {
    /// Goes to node `left` if the feature is below the threshold, or else to `left + 1`.
    #[allow(missing_docs)]
    Split {
        feature: u16,
        threshold: i16,
        left: u32,
    },
    /// A leaf with a value in [0, 1].
    Leaf(f32),
}

/// A node in eight bytes. A leaf's `left` is its own index, and its `threshold` is `LEAF_THRESHOLD`
/// plus its fixed-point value, so traversal stays at the leaf.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct PackedNode {
    left: u32,
    feature: u16,
    threshold: i16,
}

/// The nodes of any number of trees, with validated child and feature indices.
pub struct PackedForest {
    nodes: Vec<PackedNode>,
    feature_count: usize,
}

impl PackedForest {
    /// Packs `nodes`. Fails if a child index is out of bounds or not after its parent's, or if a
    /// feature index is not below `feature_count`.
    pub fn new(nodes: Vec<Node>, feature_count: usize) -> Result<Self> {
        let node_count = nodes.len();
        require!(
            feature_count > 0 && node_count < 1 << 31,
            "a forest needs at least 1 feature and fewer than 2³¹ nodes, got {feature_count} and \
             {node_count}"
        );
        let pack_node = |(index, node)| match node {
            Node::Split {
                feature,
                threshold,
                left,
            } => {
                require!(
                    usize::from(feature) < feature_count,
                    "tree node {index} tests unknown feature {feature}; the feature count is \
                     {feature_count}"
                );
                require!(
                    (index + 1..node_count - 1).contains(&(left as usize)),
                    "a tree is incomplete: node {index} has invalid child index {left}"
                );
                require!(
                    threshold < LEAF_THRESHOLD,
                    "threshold {threshold} of tree node {index} is out of range"
                );
                Ok(PackedNode {
                    left,
                    feature,
                    threshold,
                })
            }
            Node::Leaf(value) => Ok(PackedNode {
                left: index as u32,
                feature: 0,
                threshold: LEAF_THRESHOLD + (value.clamp(0.0, 1.0) * VALUE_SCALE + 0.5) as i16,
            }),
        };
        let nodes = nodes
            .into_iter()
            .enumerate()
            .map(pack_node)
            .collect::<Result<_>>()?;
        Ok(Self {
            nodes,
            feature_count,
        })
    }

    /// The value of a leaf, to within 2 × 10⁻⁵.
    #[inline]
    pub fn leaf_value(&self, leaf: u32) -> f32 {
        f32::from(self.nodes[leaf as usize].threshold - LEAF_THRESHOLD) * (1.0 / VALUE_SCALE)
    }

    /// Creates a traverser for which feature f of the window at offset w is
    /// `bytes[w + offsets[f][0]] − bytes[w + offsets[f][1]]`.
    ///
    /// # Panics
    /// Unless there is one pair of offsets for each feature.
    pub fn create_traverser<'a>(
        &'a self,
        bytes: &'a [u8],
        offsets: Vec<[u32; 2]>,
    ) -> Traverser<'a> {
        assert_eq!(offsets.len(), self.feature_count);
        let max_offset = find_max(offsets.as_flattened());
        Traverser {
            nodes: &self.nodes,
            bytes,
            window_limit: bytes.len().saturating_sub(max_offset as usize),
            offsets,
            active: Vec::new(),
            leaves: Vec::new(),
        }
    }
}

/// The traversal state of the window at `window_index` in the input.
#[derive(Clone, Copy)]
struct Cursor {
    window: u32,
    node: u32,
    window_index: u32,
}

/// A forest, its input bytes and reusable traversal buffers.
pub struct Traverser<'a> {
    nodes: &'a [PackedNode],
    bytes: &'a [u8],
    /// The exclusive upper bound on window offsets that keeps every read within `bytes`.
    window_limit: usize,
    offsets: Vec<[u32; 2]>,
    active: Vec<Cursor>,
    leaves: Vec<u32>,
}

impl Traverser<'_> {
    /// Returns the index of the leaf that each of `windows` reaches from node `root`.
    ///
    /// # Panics
    /// If `root` is out of bounds, or a window extends past the end of the input bytes.
    #[allow(unsafe_code)]
    pub fn find_leaves(&mut self, root: u32, windows: &[u32]) -> &[u32] {
        let max_window = find_max(windows);
        assert!((root as usize) < self.nodes.len() && (max_window as usize) < self.window_limit);
        let (nodes, bytes, offsets) = (self.nodes, self.bytes, &self.offsets[..]);
        // Returns the next node, and whether `node` is a split.
        let visit_node = |window: u32, node: u32| {
            // SAFETY: `node` is the root or a child index, and `PackedForest::new` validated child
            // and feature indices; a leaf always goes left. `window` is below `window_limit`.
            unsafe {
                let PackedNode {
                    left,
                    feature,
                    threshold,
                } = *nodes.get_unchecked(node as usize);
                let [minuend_offset, subtrahend_offset] =
                    *offsets.get_unchecked(usize::from(feature));
                let window = bytes.as_ptr().add(window as usize);
                let value = i32::from(*window.add(minuend_offset as usize))
                    - i32::from(*window.add(subtrahend_offset as usize));
                (
                    left + u32::from(value >= i32::from(threshold)),
                    threshold < LEAF_THRESHOLD,
                )
            }
        };
        self.leaves.resize(windows.len(), 0);
        self.active.clear();
        self.active.extend(
            windows
                .iter()
                .zip(0..)
                .map(|(&window, window_index)| Cursor {
                    window,
                    node: root,
                    window_index,
                }),
        );
        let (mut active, leaves) = (&mut self.active[..], &mut self.leaves[..]);
        let mut step_count = INITIAL_STEP_COUNT;
        while !active.is_empty() {
            for _ in 1..std::mem::replace(&mut step_count, STEPS_PER_COMPACTION) {
                for cursor in &mut *active {
                    cursor.node = visit_node(cursor.window, cursor.node).0;
                }
            }
            let mut active_count = 0;
            for index in 0..active.len() {
                let cursor = active[index];
                let (node, is_split) = visit_node(cursor.window, cursor.node);
                leaves[cursor.window_index as usize] = node;
                active[active_count] = Cursor { node, ..cursor };
                active_count += usize::from(is_split);
            }
            active = &mut active[..active_count];
        }
        &self.leaves
    }
}

fn find_max(values: &[u32]) -> u32 {
    dispatch!(isa::get_level(), _simd => values.iter().fold(0, |a, &b| a.max(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_stump(feature: u16, threshold: i16, left: u32) -> Result<PackedForest> {
        let split = Node::Split {
            feature,
            threshold,
            left,
        };
        PackedForest::new(vec![split, Node::Leaf(0.0), Node::Leaf(1.0)], 1)
    }

    #[test]
    fn find_leaves_goes_left_below_the_threshold() {
        let forest = build_stump(0, -2, 1).unwrap();
        let mut traverser = forest.create_traverser(&[0, 255, 0, 2, 5], vec![[0, 1]]);
        assert_eq!(traverser.find_leaves(0, &[0, 1, 2, 3]), [1, 2, 2, 1]);
    }

    #[test]
    fn new_rejects_invalid_features_thresholds_and_children() {
        for (feature, threshold, left) in [(1, 0, 1), (0, 256, 1), (0, 0, 0), (0, 0, 2)] {
            assert!(build_stump(feature, threshold, left).is_err());
        }
    }

    #[test]
    #[should_panic = "assertion failed"]
    fn find_leaves_panics_for_out_of_bounds_window() {
        build_stump(0, 0, 1)
            .unwrap()
            .create_traverser(&[0; 5], vec![[0, 1]])
            .find_leaves(0, &[4]);
    }
}
