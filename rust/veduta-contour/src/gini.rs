//! The Gini criterion, for 32 features at once.
//!
//! A split minimises n_L·G_L + n_R·G_R with G = 1 − Σ p². That is, it maximises the score
//! Σ left² / n_L + Σ right² / n_R, with sums over the classes' counts. With samples in order of
//! class, those counts need only comparisons and additions: no sorting and no histogram.
//!
//! The same score for two classes, contour and background, can be added with a weight.

use fearless_simd::{f32x16, i16x32, prelude::*};
use fearless_simd_macros::simd;

/// The number of features that are scored together.
pub const LANES: usize = 32;

/// Returns each lane's best score (0 if no split is allowed) and threshold, among the `pivots`
/// rows.
///
/// The first class is background, and may be empty.
#[simd]
pub fn find_best_thresholds<S: Simd>(
    simd: S,
    values: &[[i16; LANES]],
    class_sizes: &[usize],
    pivots: &[usize],
    min_child_size: usize,
    contour_weight: f32,
) -> ([f32; LANES], [i16; LANES]) {
    const PIVOTS_PER_PASS: usize = 4;
    let zero = f32x16::splat(simd, 0.0);
    let (mut scores, mut thresholds) = ([0.0; LANES], [0; LANES]);
    for group in pivots.chunks(PIVOTS_PER_PASS) {
        let rows: [_; PIVOTS_PER_PASS] = std::array::from_fn(|k| &values[group[k % group.len()]]);
        // For each pivot and half of the lanes: n_L, Σ left², Σ right².
        let mut sums = [[[zero; 3]; 2]; PIVOTS_PER_PASS];
        let mut remaining_rows = values;
        let mut background_left_counts = [[zero; 2]; PIVOTS_PER_PASS];
        for (class, &size) in class_sizes.iter().enumerate() {
            let mut left_counts = [i16x32::splat(simd, 0); PIVOTS_PER_PASS];
            for row in &remaining_rows[..size] {
                let row = i16x32::load_array_ref(simd, row);
                for k in 0..PIVOTS_PER_PASS {
                    left_counts[k] -= row
                        .simd_lt(i16x32::load_array_ref(simd, rows[k]))
                        .to_vector();
                }
            }
            remaining_rows = &remaining_rows[size..];
            for k in 0..PIVOTS_PER_PASS {
                let (low, high) = left_counts[k].widen();
                for (sum, half) in sums[k].iter_mut().zip([low, high]) {
                    let left: f32x16<S> = half.to_float();
                    let right = -left + size as f32;
                    *sum = [sum[0] + left, sum[1] + left * left, sum[2] + right * right];
                }
                if class == 0 {
                    background_left_counts[k] = [sums[k][0][0], sums[k][1][0]];
                }
            }
        }
        for k in 0..group.len() {
            let mut pivot_scores = [0.0; LANES];
            for (half, [left, left_squares, right_squares]) in sums[k].into_iter().enumerate() {
                let right = -left + values.len() as f32;
                let is_allowed = left.min(right).simd_ge(min_child_size as f32);
                let background_left = background_left_counts[k][half];
                let background_right = -background_left + class_sizes[0] as f32;
                let left_squares =
                    left_squares + sum_binary_squares(background_left, left) * contour_weight;
                let right_squares =
                    right_squares + sum_binary_squares(background_right, right) * contour_weight;
                let score = is_allowed.select(left_squares / left + right_squares / right, zero);
                score.store_slice(&mut pivot_scores[16 * half..][..16]);
            }
            for lane in 0..LANES {
                let is_better = pivot_scores[lane] > scores[lane];
                thresholds[lane] = if is_better {
                    rows[k][lane]
                } else {
                    thresholds[lane]
                };
                scores[lane] = if is_better {
                    pivot_scores[lane]
                } else {
                    scores[lane]
                };
            }
        }
    }
    (scores, thresholds)
}

#[inline(always)]
fn sum_binary_squares<S: Simd>(background: f32x16<S>, total: f32x16<S>) -> f32x16<S> {
    background * background + (total - background) * (total - background)
}
