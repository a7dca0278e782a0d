//! A random forest: its serialised form, and its batched evaluation.

use fearless_simd::dispatch;
use veduta_kernels::tree_traversal::{Node, PackedForest, Traverser};
use veduta_kernels::{Result, isa, require};

use crate::channels::Channels;
use crate::features::{FEATURE_COUNT, compute_probe_offsets};

/// The feature index that marks a leaf.
pub const LEAF: u16 = u16::MAX;
/// Pixels that traverse the trees together, so that their windows stay in cache between trees.
const BATCH_SIZE: usize = 2048;

/// Concatenated trees, each in breadth-first order, so that child indices are implicit: the
/// children of a tree's k-th split are its nodes 2k + 1 (values below the threshold) and 2k + 2.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Trees {
    /// For each node, its feature or [`LEAF`].
    pub features: Vec<u16>,
    /// For each split, its threshold.
    pub thresholds: Vec<i16>,
    /// For each leaf, the number of classes in it.
    pub leaf_sizes: Vec<u8>,
    /// The classes of all leaves, concatenated. Background is 0.
    pub leaf_classes: Vec<u8>,
    /// The counts of those classes, scaled down where a leaf's largest would exceed 255.
    pub leaf_counts: Vec<u8>,
}

/// Validated trees, packed for evaluation.
pub struct Forest {
    packed: PackedForest,
    roots: Vec<u32>,
    class_count: usize,
    /// For each node, where its classes start in `entries`.
    starts: Vec<u32>,
    entries: Vec<(u8, u8)>,
}

/// Early termination of the vote, which trades a little accuracy for speed.
#[derive(Debug, Clone, Copy)]
pub struct EarlyExit {
    /// Only the first `tree_count` trees vote.
    pub tree_count: usize,
    /// A pixel exits once its first t votes sum to less than `min_mean_vote · (t − 0.9)`.
    pub min_mean_vote: f32,
}

/// Returns the window offset of every `step`-th pixel of every `step`-th row.
fn list_window_offsets(channels: Channels, step: usize) -> Result<Vec<u32>> {
    require!(step > 0, "step must be positive");
    let (width, height) = channels.size();
    let mut windows = Vec::new();
    for y in (0..height).step_by(step) {
        windows
            .extend((0..width.div_ceil(step)).map(|x| channels.window_offset(x * step, y) as u32));
    }
    Ok(windows)
}

impl Forest {
    /// Validates and packs `trees`, whose classes are background and `token_count` tokens.
    pub fn new(trees: &Trees, token_count: usize) -> Result<Self> {
        let leaf_count = trees
            .features
            .iter()
            .filter(|&&feature| feature == LEAF)
            .count();
        let entry_count: usize = trees.leaf_sizes.iter().map(|&size| usize::from(size)).sum();
        require!(
            leaf_count > 0
                && trees.features.len().max(entry_count) < 1 << 31
                && trees.leaf_sizes.len() == leaf_count
                && trees.thresholds.len() == trees.features.len() - leaf_count
                && trees.leaf_classes.len() == entry_count
                && trees.leaf_counts.len() == entry_count,
            "the forest's arrays do not agree in length"
        );
        require!(
            !trees.leaf_sizes.contains(&0) && !trees.leaf_counts.contains(&0),
            "a leaf is empty"
        );
        require!(
            usize::from(trees.leaf_classes.iter().fold(0, |a, &b| a.max(b))) <= token_count,
            "a leaf holds an unknown token"
        );
        let pairs = trees.leaf_classes.iter().zip(&trees.leaf_counts);
        let entries: Vec<(u8, u8)> = pairs.map(|(&class, &count)| (class, count)).collect();
        let mut nodes = Vec::with_capacity(trees.features.len());
        let mut starts = Vec::with_capacity(trees.features.len() + 1);
        let (mut roots, mut next_node, mut split_count, mut start) = (Vec::new(), 0, 0, 0);
        for (index, &feature) in trees.features.iter().enumerate() {
            if index as u32 == next_node {
                roots.push(next_node);
                next_node += 1;
            }
            starts.push(start as u32);
            if feature == LEAF {
                let leaf = &entries[start..][..usize::from(trees.leaf_sizes[index - split_count])];
                let contour_count = sum_counts(leaf.iter().filter(|entry| entry.0 != 0));
                nodes.push(Node::Leaf(contour_count / sum_counts(leaf.iter())));
                start += leaf.len();
            } else {
                let (threshold, left) = (trees.thresholds[split_count], next_node);
                nodes.push(Node::Split {
                    feature,
                    threshold,
                    left,
                });
                (split_count, next_node) = (split_count + 1, next_node + 2);
            }
        }
        starts.push(start as u32);
        Ok(Self {
            packed: PackedForest::new(nodes, FEATURE_COUNT)?,
            roots,
            class_count: token_count + 1,
            starts,
            entries,
        })
    }

    /// The number of trees.
    pub fn tree_count(&self) -> usize {
        self.roots.len()
    }

    /// The number of tokens, plus one for background.
    pub fn class_count(&self) -> usize {
        self.class_count
    }

    fn create_traverser<'a>(&'a self, channels: Channels<'a>) -> Traverser<'a> {
        let offsets =
            dispatch!(isa::get_level(), simd => compute_probe_offsets(simd, channels.stride()));
        self.packed.create_traverser(channels.bytes(), offsets)
    }

    /// Returns 1 − P(background) at every `step`-th pixel of every `step`-th row.
    ///
    /// Without `early_exit`, every tree votes at every pixel.
    pub fn predict_strengths(
        &self,
        channels: Channels,
        step: usize,
        early_exit: Option<EarlyExit>,
    ) -> Result<Vec<f32>> {
        let window_offsets = list_window_offsets(channels, step)?;
        let EarlyExit {
            tree_count,
            min_mean_vote,
        } = early_exit.unwrap_or(EarlyExit {
            tree_count: self.tree_count(),
            min_mean_vote: 0.0,
        });
        require!(
            (1..=self.tree_count()).contains(&tree_count),
            "tree_count is {tree_count}; the forest has {} trees",
            self.tree_count()
        );
        let mut strengths = vec![0.0; window_offsets.len()];
        let mut traverser = self.create_traverser(channels);
        for (batch, strengths) in window_offsets
            .chunks(BATCH_SIZE)
            .zip(strengths.chunks_mut(BATCH_SIZE))
        {
            let mut windows = batch.to_vec();
            let mut pixel_indices: Vec<u16> = (0..batch.len() as u16).collect();
            let mut sums = vec![0.0; windows.len()];
            for (tree, &root) in self.roots[..tree_count].iter().enumerate() {
                let (min_sum, inverse_count) =
                    (min_mean_vote * (tree as f32 + 0.1), 1.0 / (tree + 1) as f32);
                let mut active_count = 0;
                for (pixel, &leaf) in traverser.find_leaves(root, &windows).iter().enumerate() {
                    let sum = sums[pixel] + self.packed.leaf_value(leaf);
                    strengths[usize::from(pixel_indices[pixel])] = sum * inverse_count;
                    (
                        windows[active_count],
                        pixel_indices[active_count],
                        sums[active_count],
                    ) = (windows[pixel], pixel_indices[pixel], sum);
                    active_count += usize::from(sum >= min_sum);
                }
                windows.truncate(active_count);
            }
        }
        Ok(strengths)
    }

    /// Returns each token's probability, then the background's, at every `step`-th pixel and row.
    pub fn predict_probabilities(&self, channels: Channels, step: usize) -> Result<Vec<f32>> {
        let window_offsets = list_window_offsets(channels, step)?;
        let mut probabilities = vec![0.0; window_offsets.len() * self.class_count];
        let mut traverser = self.create_traverser(channels);
        for (windows, pixels) in window_offsets
            .chunks(BATCH_SIZE)
            .zip(probabilities.chunks_mut(BATCH_SIZE * self.class_count))
        {
            for &root in &self.roots {
                let leaves = traverser.find_leaves(root, windows);
                for (&leaf, pixel) in leaves.iter().zip(pixels.chunks_mut(self.class_count)) {
                    let [start, end] =
                        [leaf, leaf + 1].map(|node| self.starts[node as usize] as usize);
                    let leaf = &self.entries[start..end];
                    let normaliser = 1.0 / (sum_counts(leaf.iter()) * self.tree_count() as f32);
                    for &(class, count) in leaf {
                        let column = usize::from(class)
                            .checked_sub(1)
                            .unwrap_or(self.class_count - 1);
                        pixel[column] += normaliser * f32::from(count);
                    }
                }
            }
        }
        Ok(probabilities)
    }
}

fn sum_counts<'a>(entries: impl Iterator<Item = &'a (u8, u8)>) -> f32 {
    entries.map(|entry| u32::from(entry.1)).sum::<u32>() as f32
}
