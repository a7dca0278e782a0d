//! The joints and masks of sixteen histograms at a time.
//!
//! Each stage is a separate short loop over all sixteen histograms, which has more
//! instruction-level parallelism than one long dependency chain. Between stages, a vector has one
//! prototype's value for each histogram.

use std::f32::consts::LN_2;

use fearless_simd::{f32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::LANES;
use veduta_kernels::math::{exp2_unclamped, load_vector, log2, reduce_vectors};

use super::OccludedBackground;

/// The number of columns of factors in (1, 2] that are multiplied together. Each lane starts at
/// 2⁻⁷, so the product over all lanes lies within 2^±112.
const COLUMNS_PER_PRODUCT: usize = 14;
const INITIAL_LOG2_PRODUCT: f32 = -7.0;
/// The floor on log₂ of a mask, which keeps the moments from becoming subnormal.
const MIN_LOG2_MASK: f32 = -40.0;

/// The same sixteen bins of each histogram.
pub type Column<S> = [f32x16<S>; LANES];

/// Up to sixteen histograms and their intermediate results. Lanes from `histogram_count` on contain
/// stale values.
pub struct Tile<'a, S: Simd> {
    pub simd: S,
    pub model: &'a OccludedBackground,
    pub histogram_count: usize,
    pub values: Vec<Column<S>>,
    /// The base-2 log-densities under the foreground class.
    foreground_log_densities: Vec<Column<S>>,
    /// Each histogram's sum of `foreground_log_densities` over the columns.
    foreground_sums: Column<S>,
    /// log₂ p(h, b), by prototype.
    pub joints: Vec<f32x16<S>>,
    /// Indexed by prototype. Contains the log-ratios x, which become masks in the lanes whose
    /// joints are exact. All 1 without a foreground class.
    pub masks: Vec<Vec<Column<S>>>,
}

impl<'a, S: Simd> Tile<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, model: &'a OccludedBackground) -> Self {
        let (prototype_count, column_count) =
            (model.prototypes.len(), model.bin_count.div_ceil(LANES));
        let zeros = f32x16::splat(simd, 0.0);
        Self {
            simd,
            model,
            histogram_count: 0,
            values: vec![[zeros; LANES]; column_count],
            foreground_log_densities: vec![[zeros; LANES]; column_count],
            foreground_sums: [zeros; LANES],
            joints: vec![zeros; prototype_count],
            masks: vec![vec![[zeros + 1.0; LANES]; column_count]; prototype_count],
        }
    }

    #[inline(always)]
    pub fn load_histograms(&mut self, histograms: &[f32]) {
        let (simd, bin_count) = (self.simd, self.model.bin_count);
        self.histogram_count = histograms.len() / bin_count;
        for (lane, histogram) in (0..LANES).zip(histograms.chunks_exact(bin_count)) {
            let (vectors, remainder) = histogram.as_chunks::<LANES>();
            for (column, values) in self.values.iter_mut().zip(vectors) {
                column[lane] = load_vector(simd, values);
            }
            if let Some(last) = self.values.get_mut(vectors.len()) {
                last[lane].as_mut_slice()[..remainder.len()].copy_from_slice(remainder);
            }
        }
        let mut sums = [f32x16::splat(simd, 0.0); LANES];
        let columns = self.values.iter().zip(&mut self.foreground_log_densities);
        for (gaussian, (values, log_values)) in self.model.foreground.iter().flatten().zip(columns)
        {
            for lane in 0..LANES {
                log_values[lane] = gaussian.compute_log_density(values[lane]);
                sums[lane] += log_values[lane];
            }
        }
        self.foreground_sums = sums;
    }

    /// Iterates over the histogram lanes whose bits are set in `mask`.
    #[inline(always)]
    pub fn iterate_lanes(&self, mask: u64) -> impl Iterator<Item = usize> + Clone + use<S> {
        let mut remaining = (mask & ((1 << self.histogram_count) - 1)) as u16;
        std::iter::from_fn(move || {
            let lane = (remaining != 0).then(|| remaining.trailing_zeros() as usize);
            remaining &= remaining.wrapping_sub(1);
            lane
        })
    }

    /// Computes the joints. One that is provably more than `negligible_bits` below its histogram's
    /// maximum gets only a lower bound.
    #[inline(always)]
    pub fn compute_joints(&mut self, negligible_bits: f32) {
        if self.model.foreground.is_none() {
            return self.compute_lower_bounds::<false>();
        }
        self.compute_lower_bounds::<true>();
        let mut max_bound = self.joints[0];
        for &bounds in &self.joints {
            max_bound = max_bound.max(bounds);
        }
        let cutoff = max_bound - (negligible_bits + self.model.bin_count as f32);
        for prototype in 0..self.joints.len() {
            let is_needed = !self.joints[prototype].simd_lt(cutoff);
            if is_needed.any_true() {
                self.refine_joints(prototype, is_needed.to_bitmask());
            }
        }
    }

    /// Computes the joints without the factors 1 + 2^−|x|, which is exact for a model without
    /// masks.
    #[inline(always)]
    fn compute_lower_bounds<const MASKED: bool>(&mut self) {
        for (prototype, gaussians) in self.model.prototypes.iter().enumerate() {
            let mut sums = self.foreground_sums;
            let columns = self.values.iter().zip(&self.foreground_log_densities);
            for ((&gaussian, log_ratios), (values, foreground)) in gaussians
                .iter()
                .zip(&mut self.masks[prototype])
                .zip(columns)
            {
                for lane in 0..LANES {
                    let log_values = gaussian.compute_log_density(values[lane]);
                    if MASKED {
                        log_ratios[lane] = log_values - foreground[lane];
                        sums[lane] += log_ratios[lane].max(0.0);
                    } else {
                        sums[lane] += log_values;
                    }
                }
            }
            self.joints[prototype] =
                reduce_vectors::<S, false>(sums) + self.model.constants[prototype];
        }
    }

    /// Includes the factors 1 + 2^−|x| in the joints of `prototype` for the lanes in `lane_mask`,
    /// and converts x to masks.
    #[inline(always)]
    fn refine_joints(&mut self, prototype: usize, lane_mask: u64) {
        let (ones, lanes) = (f32x16::splat(self.simd, 1.0), self.iterate_lanes(lane_mask));
        for columns in self.masks[prototype].chunks_mut(COLUMNS_PER_PRODUCT) {
            let mut products = [ones * INITIAL_LOG2_PRODUCT.exp2(); LANES];
            for column in columns {
                for lane in lanes.clone() {
                    let log_ratio = column[lane];
                    let power = exp2_unclamped((-log_ratio.abs()).max(MIN_LOG2_MASK));
                    let factor = power + ones;
                    products[lane] *= factor;
                    column[lane] = log_ratio.simd_gt(0.0).select(ones, power) / factor;
                }
            }
            let log_values = log2(reduce_vectors::<S, true>(products));
            self.joints[prototype] += log_values - INITIAL_LOG2_PRODUCT * LANES as f32;
        }
    }
}

/// Returns ln p(h, b), with shape (histograms, prototypes).
#[simd]
pub fn compute_log_joint<S: Simd>(
    simd: S,
    model: &OccludedBackground,
    histograms: &[f32],
) -> Vec<f32> {
    let mut tile = Tile::new(simd, model);
    let mut joints = Vec::with_capacity(histograms.len() / model.bin_count * tile.joints.len());
    for chunk in histograms.chunks(LANES * model.bin_count) {
        tile.load_histograms(chunk);
        tile.compute_joints(f32::INFINITY);
        for lane in 0..tile.histogram_count {
            joints.extend(tile.joints.iter().map(|log_values| log_values[lane] * LN_2));
        }
    }
    joints
}

/// Returns the masks, with shape (histograms, prototypes, bins).
#[simd]
pub fn compute_masks<S: Simd>(simd: S, model: &OccludedBackground, histograms: &[f32]) -> Vec<f32> {
    let mut tile = Tile::new(simd, model);
    let mut masks = Vec::with_capacity(histograms.len() * tile.joints.len());
    for chunk in histograms.chunks(LANES * model.bin_count) {
        tile.load_histograms(chunk);
        tile.compute_joints(f32::INFINITY);
        for lane in 0..tile.histogram_count {
            for columns in &tile.masks {
                let row = columns.iter().flat_map(|column| column[lane].to_array());
                masks.extend(row.take(model.bin_count));
            }
        }
    }
    masks
}
