//! Grows one tree breadth-first, without materialising the samples × features matrix.
//!
//! Each node samples its candidate features, and only those are read from the channels. The
//! candidate thresholds are the values of up to 24 random samples of the node.

use std::hint::black_box;

use fearless_simd::dispatch;
use rand::SeedableRng;
use rand::seq::index;
use rand_pcg::Pcg64;
use veduta_kernels::{Monitor, Result, isa, require};

use crate::channels::Channels;
use crate::features::{FEATURE_COUNT, PLANE_COUNT, PROBES, Probe, WINDOW_SIZE};
use crate::forest::{LEAF, Trees};
use crate::gini::{LANES, find_best_thresholds};

const MAX_THRESHOLD_COUNT: usize = 24;
/// A larger node chooses its split on an evenly spaced subsample, so that counts fit `i16`.
const MAX_SPLIT_SAMPLES: usize = 16_384;

/// A labelled training pixel.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The index of its photo.
    pub photo: usize,
    /// Its column.
    pub x: usize,
    /// Its row.
    pub y: usize,
    /// 0 for background, or its token counted from 1.
    pub class: u8,
}

/// The hyperparameters of [`grow_tree`].
#[derive(Clone, Copy, Debug)]
pub struct TreeSettings {
    /// The number of candidate features per node.
    pub features_per_node: usize,
    /// The minimum number of samples on each side of a split.
    pub min_samples_leaf: usize,
    /// The weight of the contour/background Gini score, relative to that of the tokens.
    pub contour_weight: f32,
    /// The same seed and samples give the same tree.
    pub seed: u64,
}

#[derive(Clone, Copy)]
struct Window<'a> {
    bytes: &'a [u8],
    stride: usize,
}

impl Window<'_> {
    #[inline(always)]
    fn read_feature(&self, [plus, minus]: [Probe; 2]) -> i16 {
        let read_byte = |probe: Probe| i16::from(self.bytes[probe.offset(self.stride)]);
        read_byte(plus) - read_byte(minus)
    }
}

/// Grows a tree on `samples` of `photos`. Cancelling `monitor` turns all open nodes into leaves.
///
/// It is fastest with the samples in order of photo, row and column.
pub fn grow_tree(
    photos: &[Channels],
    samples: &[Sample],
    settings: TreeSettings,
    monitor: &Monitor,
) -> Result<Trees> {
    require!(!samples.is_empty(), "a tree needs at least one sample");
    require!(
        (1..=FEATURE_COUNT).contains(&settings.features_per_node) && settings.min_samples_leaf > 0,
        "features_per_node must be 1 to {FEATURE_COUNT}, and min_samples_leaf positive"
    );
    let mut windows = Vec::with_capacity(samples.len());
    for &Sample { photo, x, y, class } in samples {
        let contains_sample = |channels: &Channels| x < channels.size().0 && y < channels.size().1;
        require!(
            photos.get(photo).is_some_and(contains_sample),
            "a sample lies outside the photos"
        );
        require!(class < u8::MAX, "there can be at most 254 tokens");
        let channels = photos[photo];
        windows.push(Window {
            bytes: &channels.bytes()[channels.window_offset(x, y)..],
            stride: channels.stride(),
        });
    }
    // Each node is a slice of `order`, within which samples are sorted by class.
    let mut order: Vec<Member> = (0..)
        .zip(samples)
        .map(|(index, sample)| (index, sample.class))
        .collect();
    order.sort_by_key(|member| member.1);
    let mut rng = Pcg64::seed_from_u64(settings.seed);
    let (mut tree, mut values) = (Trees::default(), Vec::new());
    let mut level = vec![order.as_mut_slice()];
    while !level.is_empty() {
        let mut row_count = 0;
        let searches: Vec<SplitSearch> = level
            .iter()
            .map(|members| SplitSearch::new(members, settings, &mut row_count, &mut rng))
            .collect();
        values.resize(row_count, [0; LANES]);
        read_values(&windows, &searches, &mut values, monitor);
        let mut next_level = Vec::new();
        for (members, search) in level.into_iter().zip(searches) {
            let split = (!monitor.is_cancelled())
                .then(|| search.find_best_split(&values, settings.contour_weight, &mut rng));
            let Some((feature, threshold)) = split.flatten() else {
                push_leaf(&mut tree, members);
                continue;
            };
            let goes_left = |member: &Member| {
                windows[member.0 as usize].read_feature(PROBES[usize::from(feature)]) < threshold
            };
            let (left, right): (Vec<Member>, Vec<Member>) =
                members.iter().partition(|member| goes_left(member));
            let children = members.split_at_mut(left.len());
            children.0.copy_from_slice(&left);
            children.1.copy_from_slice(&right);
            next_level.extend([children.0, children.1]);
            tree.features.push(feature);
            tree.thresholds.push(threshold);
        }
        level = next_level;
    }
    Ok(tree)
}

/// A sample's index and class.
type Member = (u32, u8);

fn group_by_class(members: &[Member]) -> impl Iterator<Item = &[Member]> {
    members.chunk_by(|a, b| a.1 == b.1)
}

fn push_leaf(tree: &mut Trees, members: &[Member]) {
    let max_count = group_by_class(members)
        .map(<[_]>::len)
        .fold(255, usize::max);
    let first_entry = tree.leaf_classes.len();
    for class in group_by_class(members) {
        let count = (class.len() * 255 + max_count / 2) / max_count;
        if count > 0 {
            tree.leaf_classes.push(class[0].1);
            tree.leaf_counts.push(count as u8);
        }
    }
    tree.features.push(LEAF);
    tree.leaf_sizes
        .push((tree.leaf_classes.len() - first_entry) as u8);
}

/// A node's candidate features, and the samples that score them. Both are empty for a leaf.
#[derive(Default)]
struct SplitSearch {
    features: Vec<u16>,
    subsample: Vec<Member>,
    min_child_size: usize,
    /// Its first row in the value buffer. Rows are ordered by feature block, then by sample.
    first_row: usize,
}

impl SplitSearch {
    fn new(
        members: &[Member],
        settings: TreeSettings,
        row_count: &mut usize,
        rng: &mut Pcg64,
    ) -> Self {
        if members[0].1 == members[members.len() - 1].1
            || members.len() / 2 < settings.min_samples_leaf
        {
            return Self::default();
        }
        let spacing = members.len().div_ceil(MAX_SPLIT_SAMPLES);
        let features = index::sample(rng, FEATURE_COUNT, settings.features_per_node);
        let search = Self {
            features: features.iter().map(|feature| feature as u16).collect(),
            subsample: members.iter().step_by(spacing).copied().collect(),
            min_child_size: settings.min_samples_leaf.div_ceil(spacing),
            first_row: *row_count,
        };
        *row_count += search.features.len().div_ceil(LANES) * search.subsample.len();
        search
    }

    /// Returns the best feature and its threshold, which is midway between the two sides.
    fn find_best_split(
        &self,
        values: &[[i16; LANES]],
        contour_weight: f32,
        rng: &mut Pcg64,
    ) -> Option<(u16, i16)> {
        let sample_count = self.subsample.len();
        let background_count = self.subsample.partition_point(|member| member.1 == 0);
        let token_sizes = group_by_class(&self.subsample[background_count..]).map(<[_]>::len);
        let class_sizes: Vec<usize> = [background_count].into_iter().chain(token_sizes).collect();
        let pivots =
            index::sample(rng, sample_count, sample_count.min(MAX_THRESHOLD_COUNT)).into_vec();
        let (mut best_score, mut best) = (0.0, None);
        for (block, features) in self.features.chunks(LANES).enumerate() {
            let values = &values[self.first_row + block * sample_count..][..sample_count];
            let (scores, thresholds) = dispatch!(isa::get_level(), simd =>
                find_best_thresholds(simd, values, &class_sizes, &pivots, self.min_child_size, contour_weight));
            for (lane, &feature) in features.iter().enumerate() {
                if scores[lane] > best_score {
                    (best_score, best) = (
                        scores[lane],
                        Some((feature, values, lane, thresholds[lane])),
                    );
                }
            }
        }
        let (feature, values, lane, lowest_right) = best?;
        let highest_left = values
            .iter()
            .map(|row| row[lane])
            .filter(|&value| value < lowest_right)
            .max()?;
        Some((feature, (highest_left + lowest_right + 1).div_euclid(2)))
    }
}

/// Reads the feature values of a whole tree level in sample order, for cache locality.
fn read_values(
    windows: &[Window],
    searches: &[SplitSearch],
    values: &mut [[i16; LANES]],
    monitor: &Monitor,
) {
    let mut destinations = vec![None; windows.len()];
    for search in searches {
        for (row, member) in search.subsample.iter().enumerate() {
            destinations[member.0 as usize] = Some((search, search.first_row + row));
        }
    }
    let probes = &PROBES[..];
    let mut unprefetched_length = 0usize;
    for (window, destination) in windows
        .iter()
        .zip(destinations)
        .take_while(|_| !monitor.is_cancelled())
    {
        let Some((search, row)) = destination else {
            continue;
        };
        // Prefetches newly covered rows sequentially, which costs less than random cache misses.
        let row_length = PLANE_COUNT * window.stride;
        let following_bytes = window
            .bytes
            .get(WINDOW_SIZE * row_length..)
            .unwrap_or_default();
        let new_length = unprefetched_length.wrapping_sub(following_bytes.len());
        if new_length <= 4 * row_length {
            black_box(
                following_bytes
                    .iter()
                    .take(new_length)
                    .step_by(64)
                    .fold(0, |checksum, byte| checksum | byte),
            );
        }
        unprefetched_length = following_bytes.len();
        for (block, features) in search.features.chunks(LANES).enumerate() {
            for (value, &feature) in values[row + block * search.subsample.len()]
                .iter_mut()
                .zip(features)
            {
                *value = window.read_feature(probes[usize::from(feature)]);
            }
        }
    }
}
