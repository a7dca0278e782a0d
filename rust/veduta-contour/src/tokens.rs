//! DAISY-like descriptors of boundary patches, whose clusters are the tokens.
//!
//! The patch's derivative along each of 8 directions is rectified, then pooled by 25 Gaussians:
//! one at the centre (σ = 2.5) and 8 on each ring of radius 5, 10 and 15 (σ = half the radius).
//! The 200 values, ordered by direction and then by Gaussian, are scaled to unit length.

use std::f32::consts::FRAC_PI_4;
use std::sync::LazyLock;

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::{Result, isa, require};

use crate::features::{RADIUS, WINDOW_SIZE};

/// The length of a patch's descriptor.
pub const DESCRIPTOR_LENGTH: usize = 8 * POOL_COUNT;
const POOL_COUNT: usize = 25;

/// For each pixel of a patch, its weight in each Gaussian; padded to a multiple of the vector
/// width.
static WEIGHTS: LazyLock<Vec<[f32; 32]>> = LazyLock::new(|| {
    let compute_weight = |pixel: usize, pool: usize| {
        let ring = 5.0 * pool.div_ceil(8) as f32;
        let (sigma, (sin, cos)) = (ring.max(5.0) / 2.0, (pool as f32 * FRAC_PI_4).sin_cos());
        let dx = (pixel % WINDOW_SIZE) as f32 - RADIUS as f32 - ring * cos;
        let dy = (pixel / WINDOW_SIZE) as f32 - RADIUS as f32 - ring * sin;
        // The floor keeps products clear of subnormal numbers, which are slow.
        (-(dx * dx + dy * dy) / (2.0 * sigma * sigma))
            .max(-30.0)
            .exp()
            / (sigma * sigma)
    };
    let compute_pool_weights = |pixel| std::array::from_fn(|pool| compute_weight(pixel, pool));
    (0..WINDOW_SIZE * WINDOW_SIZE)
        .map(compute_pool_weights)
        .collect()
});

/// Returns the concatenated descriptors of concatenated binary 35×35 `patches`.
pub fn describe_patches(patches: &[u8]) -> Result<Vec<f32>> {
    let (patches, remainder) = patches.as_chunks::<{ WINDOW_SIZE * WINDOW_SIZE }>();
    require!(
        remainder.is_empty(),
        "patches must be {WINDOW_SIZE} pixels square"
    );
    let mut descriptors = vec![0.0; patches.len() * DESCRIPTOR_LENGTH];
    let directions = std::array::from_fn(|k| (k as f32 * FRAC_PI_4).sin_cos());
    for (patch, descriptor) in patches
        .iter()
        .zip(descriptors.chunks_mut(DESCRIPTOR_LENGTH))
    {
        dispatch!(isa::get_level(), simd => describe_patch(simd, patch, &directions, descriptor));
    }
    Ok(descriptors)
}

#[simd]
fn describe_patch<S: Simd>(
    _: S,
    patch: &[u8; WINDOW_SIZE * WINDOW_SIZE],
    directions: &[(f32, f32); 8],
    descriptor: &mut [f32],
) {
    // Each row as a bit mask shifted left by one, with an empty row above and below.
    let mut rows = [0u64; WINDOW_SIZE + 2];
    for (bits, row) in rows[1..].iter_mut().zip(patch.as_chunks::<WINDOW_SIZE>().0) {
        *bits = (0..WINDOW_SIZE)
            .map(|x| u64::from(row[x] != 0) << (x + 1))
            .sum();
    }
    // A binary patch has only nine gradients, so pooling can come before the directions.
    let mut pooled = [[0.0f32; 32]; 9];
    let weights = &*WEIGHTS;
    for y in 0..WINDOW_SIZE {
        let (left, right, above, below) = (
            rows[y + 1],
            rows[y + 1] >> 2,
            rows[y] >> 1,
            rows[y + 2] >> 1,
        );
        let mut nonzero_gradients = ((left ^ right) | (above ^ below)) & ((1 << WINDOW_SIZE) - 1);
        while nonzero_gradients != 0 {
            let x = nonzero_gradients.trailing_zeros() as usize;
            nonzero_gradients &= nonzero_gradients - 1;
            let encode_difference =
                |from: u64, to: u64| (1 + (to >> x & 1) - (from >> x & 1)) as usize;
            let sums =
                &mut pooled[3 * encode_difference(above, below) + encode_difference(left, right)];
            let weight = weights[y * WINDOW_SIZE + x];
            *sums = std::array::from_fn(|pool| sums[pool] + weight[pool]);
        }
    }
    for (values, (sin, cos)) in descriptor
        .as_chunks_mut::<POOL_COUNT>()
        .0
        .iter_mut()
        .zip(directions)
    {
        for (gradient, sums) in pooled.iter().enumerate() {
            let (dx, dy) = ((gradient % 3) as f32 - 1.0, (gradient / 3) as f32 - 1.0);
            let response = (dx * cos + dy * sin).max(0.0);
            values
                .iter_mut()
                .zip(sums)
                .for_each(|(value, sum)| *value += response * sum);
        }
    }
    let norm = descriptor
        .iter()
        .map(|value| value * value)
        .sum::<f32>()
        .sqrt()
        .max(1e-12);
    descriptor.iter_mut().for_each(|value| *value /= norm);
}
