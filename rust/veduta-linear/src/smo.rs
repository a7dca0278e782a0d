//! Sequential minimal optimisation, with second-order working set selection (Fan, Chen and Lin
//! 2005).
//!
//! The signed dual variables β sum to zero, and w = Σ βᵢxᵢ. The dual objective's gradient for row i
//! is yᵢ − w·xᵢ, which is also the bias that would put the row exactly on its margin. At the
//! optimum, no row whose β can increase has a larger gradient than a row whose β can decrease. Each
//! step transfers β between a pair of rows that violates this condition.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use veduta_kernels::Monitor;
use veduta_kernels::math::{dot, find_argmax, find_min_max};

/// Scores are sums of terms as large as Σ|βᵢ|‖xᵢ‖². A gap below this fraction of that magnitude is
/// f32 rounding error.
const RELATIVE_PRECISION: f32 = 2e-7;
const MIN_TOLERANCE: f32 = 2e-6;
const MAX_STEPS_PER_ROW: usize = 100_000;

/// A dual variable β and its bounds: [0, C₊] for a positive and [−C₋, 0] for a negative.
#[derive(Clone, Copy)]
pub struct DualVariable {
    pub value: f64,
    lower_bound: f64,
    upper_bound: f64,
}

impl DualVariable {
    pub fn with_bounds(lower_bound: f64, upper_bound: f64) -> Self {
        let value = 0.0;
        Self {
            value,
            lower_bound,
            upper_bound,
        }
    }

    /// Adds `step`, landing exactly on a bound that it reaches, since bounds are tested by
    /// equality.
    fn add_step(&mut self, step: f64) {
        self.value = match step {
            _ if step >= self.upper_bound - self.value => self.upper_bound,
            _ if step <= self.lower_bound - self.value => self.lower_bound,
            _ => self.value + step,
        };
    }

    /// Returns additive masks for increasing and for decreasing β: 0 if that is feasible, otherwise
    /// −∞.
    fn compute_masks(self) -> (f32, f32) {
        let to_mask = |is_feasible| if is_feasible { 0.0 } else { f32::NEG_INFINITY };
        (
            to_mask(self.value < self.upper_bound),
            to_mask(self.value > self.lower_bound),
        )
    }
}

/// Optimises `duals` for the Gram matrix `kernel`. Returns the bias and the achieved tolerance,
/// which exceeds `tolerance` if f32 rounding requires it.
#[simd]
pub fn optimise_duals<S: Simd>(
    simd: S,
    duals: &mut [DualVariable],
    kernel: &[f32],
    diagonal: &[f32],
    tolerance: f32,
    monitor: &Monitor,
) -> (f32, f32) {
    let row_count = duals.len();
    let diagonal = &diagonal[..row_count];
    let values: Vec<f32> = duals.iter().map(|dual| dual.value as f32).collect();
    let mut buffer = vec![0.0; 5 * row_count];
    let mut columns = buffer.chunks_exact_mut(row_count);
    let [gradients, increase_masks, decrease_masks, gaps, priorities] = std::array::from_fn(|_| {
        &mut columns.next().expect("the buffer has five columns")[..row_count]
    });
    for (index, dual) in duals.iter().enumerate() {
        let label = if dual.upper_bound > 0.0 { 1.0 } else { -1.0 };
        gradients[index] = label - dot(simd, &values, &kernel[index * row_count..][..row_count]);
        (increase_masks[index], decrease_masks[index]) = dual.compute_masks();
    }
    let compute_magnitude =
        |dual: DualVariable, index: usize| dual.value.abs() * f64::from(diagonal[index]);
    let mut magnitude: f64 = (0..row_count)
        .map(|index| compute_magnitude(duals[index], index))
        .sum();
    let (mut bias, mut achieved_tolerance) = (0.0, tolerance);
    for _ in 0..MAX_STEPS_PER_ROW * row_count {
        for index in 0..row_count {
            priorities[index] = gradients[index] + increase_masks[index];
        }
        let Some(up) = find_argmax(simd, priorities) else {
            break;
        };
        let max_gradient = gradients[up];
        let up_diagonal = diagonal[up];
        let up_kernel_row = &kernel[up * row_count..][..row_count];
        let compute_curvature =
            |index: usize| (up_diagonal + diagonal[index] - 2.0 * up_kernel_row[index]).max(1e-12);
        for index in 0..row_count {
            gaps[index] = max_gradient - gradients[index] + decrease_masks[index];
            priorities[index] = gaps[index] * gaps[index].abs() / compute_curvature(index);
        }
        let gap = find_min_max(simd, gaps).1;
        bias = max_gradient - gap / 2.0;
        achieved_tolerance = tolerance.max(MIN_TOLERANCE + RELATIVE_PRECISION * magnitude as f32);
        let has_converged = gap < achieved_tolerance;
        let down =
            find_argmax(simd, priorities).filter(|_| !has_converged && !monitor.is_cancelled());
        let Some(down) = down else { break };
        let step = f64::from(gaps[down] / compute_curvature(down))
            .min(duals[up].upper_bound - duals[up].value)
            .min(duals[down].value - duals[down].lower_bound);
        for (index, step) in [(up, step), (down, -step)] {
            magnitude -= compute_magnitude(duals[index], index);
            duals[index].add_step(step);
            magnitude += compute_magnitude(duals[index], index);
            (increase_masks[index], decrease_masks[index]) = duals[index].compute_masks();
        }
        let (step, down_kernel_row) = (step as f32, &kernel[down * row_count..][..row_count]);
        for index in 0..row_count {
            gradients[index] -= step * (up_kernel_row[index] - down_kernel_row[index]);
        }
    }
    (bias, achieved_tolerance)
}
