//! A tile of scores, and the pooling kernels that consume it while it is in the L1 cache.

use std::ops::Range;

use fearless_simd::{f32x16, i32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::LANES;
use veduta_kernels::math::{as_vectors, as_vectors_mut, load_vector};

pub const TILE_WINDOWS: usize = 48;
pub const TILE_DETECTORS: usize = 64;

/// The even and odd parts of the scores of `windows` (rows) for `width` detectors (columns).
#[repr(C, align(64))]
pub struct Tile {
    pub even: [f32; TILE_WINDOWS * TILE_DETECTORS],
    pub odd: [f32; TILE_WINDOWS * TILE_DETECTORS],
    pub windows: Range<usize>,
    pub width: usize,
}

impl Tile {
    pub fn new() -> Self {
        let zeros = [0.0; TILE_WINDOWS * TILE_DETECTORS];
        Self {
            even: zeros,
            odd: zeros,
            windows: 0..0,
            width: 0,
        }
    }

    /// Returns the scores of the window in `row` for the sixteen detectors of `panel`.
    #[inline(always)]
    fn compute_scores<S: Simd>(&self, simd: S, row: usize, panel: usize, scale: f32) -> f32x16<S> {
        let index = row * (self.width / LANES) + panel;
        (load_vector(simd, &as_vectors(&self.even)[index])
            + load_vector(simd, &as_vectors(&self.odd)[index]).abs())
            * scale
    }
}

/// Updates each detector's maximum in `scores`, and its window index in `windows`.
#[simd]
pub fn update_maxima<S: Simd>(
    simd: S,
    tile: &Tile,
    scales: &[f32],
    scores: &mut [f32],
    windows: &mut [i32],
) {
    for panel in 0..tile.width / LANES {
        let scores = &mut as_vectors_mut(scores)[panel];
        let windows = &mut as_vectors_mut(windows)[panel];
        let (mut best, mut best_window) =
            (load_vector(simd, scores), i32x16::from_slice(simd, windows));

        for (row, &scale) in scales[tile.windows.clone()].iter().enumerate() {
            let score = tile.compute_scores(simd, row, panel, scale);
            best_window = score.simd_gt(best).select(
                i32x16::splat(simd, (tile.windows.start + row) as i32),
                best_window,
            );
            best = best.max(score);
        }
        best.store_slice(scores);
        best_window.store_slice(windows);
    }
}

/// Adds Σ max(score − `threshold`, 0)² over the tile's windows to each detector's entry in `sums`.
#[simd]
pub fn accumulate_excess<S: Simd>(
    simd: S,
    tile: &Tile,
    scales: &[f32],
    threshold: f32,
    sums: &mut [f32],
) {
    for (panel, sums) in as_vectors_mut(&mut sums[..tile.width])
        .iter_mut()
        .enumerate()
    {
        let mut sum = load_vector(simd, sums);
        for (row, &scale) in scales[tile.windows.clone()].iter().enumerate() {
            let excess = (tile.compute_scores(simd, row, panel, scale) - threshold).max(0.0);
            sum = excess.mul_add(excess, sum);
        }
        sum.store_slice(sums);
    }
}

/// Adds Σ weight · max(score − `threshold`, 0)² over the tile's detectors to each window's entry in
/// `attribution`.
#[simd]
pub fn accumulate_attribution<S: Simd>(
    simd: S,
    tile: &Tile,
    scales: &[f32],
    threshold: f32,
    weights: &[f32],
    attribution: &mut [f32],
) {
    for (row, window) in tile.windows.clone().enumerate() {
        let mut sum = f32x16::splat(simd, 0.0);
        for (panel, weights) in as_vectors(&weights[..tile.width]).iter().enumerate() {
            let excess =
                (tile.compute_scores(simd, row, panel, scales[window]) - threshold).max(0.0);
            sum = (excess * excess).mul_add(load_vector(simd, weights), sum);
        }
        attribution[window] += sum.reduce_sum();
    }
}

/// Copies the tile's scores into `maps`, which has shape (tile detectors, all windows).
#[simd]
pub fn copy_score_maps<S: Simd>(simd: S, tile: &Tile, scales: &[f32], maps: &mut [f32]) {
    for panel in 0..tile.width / LANES {
        for (row, window) in tile.windows.clone().enumerate() {
            for (lane, score) in tile
                .compute_scores(simd, row, panel, scales[window])
                .to_array()
                .into_iter()
                .enumerate()
            {
                maps[(panel * LANES + lane) * scales.len() + window] = score;
            }
        }
    }
}

/// A window whose score exceeds the threshold for one of a tile's detectors.
#[derive(Clone, Copy)]
pub struct Activation {
    pub window: u32,
    pub band: u8,
    pub detector: u8,
    /// The score minus the threshold, negated if the mirrored window gave the score.
    pub excess: f32,
}

/// Appends the activations of the tile's first `detector_count` detectors to `activations`.
#[simd]
pub fn collect_activations<S: Simd>(
    simd: S,
    tile: &Tile,
    scales: &[f32],
    threshold: f32,
    band: usize,
    detector_count: usize,
    activations: &mut Vec<Activation>,
) {
    for (row, window) in tile.windows.clone().enumerate() {
        let mut flags = 0;
        for panel in 0..tile.width / LANES {
            flags |= tile
                .compute_scores(simd, row, panel, scales[window])
                .simd_gt(threshold)
                .to_bitmask()
                << (LANES * panel);
        }
        flags &= u64::MAX >> TILE_DETECTORS.saturating_sub(detector_count);
        while flags != 0 {
            let detector = flags.trailing_zeros() as usize;
            let even = tile.even[row * tile.width + detector];
            let odd = tile.odd[row * tile.width + detector];
            activations.push(Activation {
                window: window as u32,
                band: band as u8,
                detector: detector as u8,
                excess: ((even + odd.abs()) * scales[window] - threshold).copysign(odd),
            });
            flags &= flags - 1;
        }
    }
}
