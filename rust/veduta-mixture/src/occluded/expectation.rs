//! The expectation step over a block of histograms.

use fearless_simd::{f32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::math::{exp2, load_vector, log2};
use veduta_kernels::{LANES, prefetch};

use super::tile::{Column, Tile};
use super::{LogGaussian, OccludedBackground};
use crate::statistics::BlockSums;

/// A prototype this many bits less likely than another cannot change an f32 sum, and is skipped.
const NEGLIGIBLE_BITS: f32 = 30.0;

/// Σw, Σwd and Σwd² for sixteen bins.
type MomentVectors<S> = [f32x16<S>; 3];

/// Returns the statistics of `block`. The moments have shape (prototypes + 1, 3, padded bins), with
/// the foreground class last.
#[simd]
pub fn sum_block<S: Simd>(simd: S, model: &OccludedBackground, block: &[f32]) -> BlockSums<f32> {
    let (prototype_count, vectors_per_row) =
        (model.prototypes.len(), model.bin_count.div_ceil(LANES));
    let zeros = f32x16::splat(simd, 0.0);
    let (mut tile, mut log2_likelihood, mut counts) =
        (Tile::new(simd, model), 0.0, vec![0.0; prototype_count]);
    // 1 − Σ_b q_b·m_bi: the weight of the foreground class.
    let mut foreground_weights = vec![[zeros + 1.0; LANES]; vectors_per_row];
    let mut moments = vec![[zeros; 3]; (prototype_count + 1) * vectors_per_row];
    let (prototype_moments, foreground_moments) =
        moments.split_at_mut(prototype_count * vectors_per_row);
    let mut tiles = block.chunks(LANES * model.bin_count);
    while let Some(histograms) = tiles.next() {
        tile.load_histograms(histograms);
        let next_tile = tiles.clone().next().unwrap_or(&[]);
        let mut prefetch_chunks =
            next_tile.chunks(next_tile.len().div_ceil(prototype_count).max(1));
        // The extra bit keeps rounding from treating a lower bound as an exact joint.
        tile.compute_joints(NEGLIGIBLE_BITS + 1.0);
        let likelihoods = normalise_joints(simd, &mut tile.joints)
            .to_array()
            .map(f64::from);
        log2_likelihood += likelihoods[..tile.histogram_count].iter().sum::<f64>();
        for (prototype, moments) in prototype_moments
            .chunks_exact_mut(vectors_per_row)
            .enumerate()
        {
            prefetch(prefetch_chunks.next().unwrap_or(&[]));
            counts[prototype] +=
                add_prototype_moments(&tile, prototype, &mut foreground_weights, moments);
        }
        if let Some(gaussians) = &model.foreground {
            add_foreground_moments(
                &tile,
                gaussians,
                &mut foreground_weights,
                foreground_moments,
            );
        }
    }
    let mut flat_moments = Vec::with_capacity(moments.len() * 3 * LANES);
    for class in moments.chunks_exact(vectors_per_row) {
        for order in 0..3 {
            flat_moments.extend(class.iter().flat_map(|sums| sums[order].to_array()));
        }
    }
    BlockSums {
        log_likelihood: log2_likelihood * std::f64::consts::LN_2,
        counts,
        moments: flat_moments,
    }
}

/// Adds `tile`, whose joints have been normalised to posteriors, to the moments of `prototype`, and
/// subtracts the weights from `foreground_weights`. Returns Σq.
#[inline(always)]
fn add_prototype_moments<S: Simd>(
    tile: &Tile<S>,
    prototype: usize,
    foreground_weights: &mut [Column<S>],
    sums: &mut [MomentVectors<S>],
) -> f32 {
    let posteriors = &tile.joints[prototype];
    let active_lanes =
        tile.iterate_lanes(posteriors.simd_gt((-NEGLIGIBLE_BITS).exp2()).to_bitmask());
    let columns = tile
        .values
        .iter()
        .zip(&tile.masks[prototype])
        .zip(foreground_weights);
    for ((gaussian, sums), ((values, masks), foreground_weights)) in tile.model.prototypes
        [prototype]
        .iter()
        .zip(sums)
        .zip(columns)
    {
        let (mean, mut moments) = (load_vector(tile.simd, &gaussian.mean), *sums);
        for lane in active_lanes.clone() {
            let weights = masks[lane] * posteriors.as_slice()[lane];
            foreground_weights[lane] -= weights;
            add_moments(&mut moments, weights, values[lane] - mean);
        }
        *sums = moments;
    }
    active_lanes.map(|lane| posteriors[lane]).sum()
}

/// Adds `tile` to the foreground moments, and resets `foreground_weights` to 1.
#[inline(always)]
fn add_foreground_moments<S: Simd>(
    tile: &Tile<S>,
    gaussians: &[LogGaussian],
    foreground_weights: &mut [Column<S>],
    sums: &mut [MomentVectors<S>],
) {
    let ones = f32x16::splat(tile.simd, 1.0);
    let columns = tile.values.iter().zip(foreground_weights);
    for ((gaussian, sums), (values, foreground_weights)) in gaussians.iter().zip(sums).zip(columns)
    {
        let (mean, mut moments) = (load_vector(tile.simd, &gaussian.mean), *sums);
        for (&values, foreground_weights) in values
            .iter()
            .zip(foreground_weights)
            .take(tile.histogram_count)
        {
            add_moments(
                &mut moments,
                std::mem::replace(foreground_weights, ones).max(0.0),
                values - mean,
            );
        }
        *sums = moments;
    }
}

/// Converts log₂ p(h, b) to posteriors in place, and returns log₂ p(h).
#[inline(always)]
fn normalise_joints<S: Simd>(simd: S, joints: &mut [f32x16<S>]) -> f32x16<S> {
    let (mut max_joint, mut total) = (joints[0], f32x16::splat(simd, 0.0));
    for &joint in joints.iter() {
        max_joint = max_joint.max(joint);
    }
    for joint in joints.iter_mut() {
        *joint = exp2(*joint - max_joint);
        total += *joint;
    }
    for joint in joints {
        *joint /= total;
    }
    max_joint + log2(total)
}

#[inline(always)]
fn add_moments<S: Simd>(sums: &mut MomentVectors<S>, weights: f32x16<S>, difference: f32x16<S>) {
    let first = weights * difference;
    *sums = [
        sums[0] + weights,
        sums[1] + first,
        first.mul_add(difference, sums[2]),
    ];
}
