//! Spatial context: each group of sixteen channels is replaced by its mean over a box around the
//! cell.
//!
//! Boxes are clipped to the grid, so a large radius pools a whole row, or the whole photo. A
//! summed-area table makes the cost independent of the radius. With B the box sums and N their
//! counts, the operator is N⁻¹B, and its adjoint is BᵀN⁻¹, where Bᵀ sums over the reflected box.

use fearless_simd::{dispatch, f32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::math::{as_vectors, as_vectors_mut, load_vector};
use veduta_kernels::{AlignedVec, LANES, isa};

/// The extent of a pooling box in cells: above, below, and to each side of its centre.
pub type PoolingRadii = [u16; 3];

/// Pools `values` in place. Each cell has one group of channels per entry of `pooling_radii`.
pub fn pool_means(values: &mut [f32], shape: [usize; 2], pooling_radii: &[PoolingRadii]) {
    dispatch!(isa::get_level(), simd =>
        apply_box_filter::<_, false>(simd, values, shape, pooling_radii));
}

/// Applies the adjoint of [`pool_means`] to the gradients in `values`, in place.
pub fn backpropagate_pooling(
    values: &mut [f32],
    shape: [usize; 2],
    pooling_radii: &[PoolingRadii],
) {
    dispatch!(isa::get_level(), simd =>
        apply_box_filter::<_, true>(simd, values, shape, pooling_radii));
}

/// Returns, for each index along an axis, the bounds of its box in the summed-area table (reflected
/// if `is_adjoint`), and the reciprocal of the length of its unreflected box.
fn compute_box_spans(
    length: usize,
    [before, after]: [u16; 2],
    is_adjoint: bool,
) -> Vec<(usize, usize, f32)> {
    let compute_bounds = |index: usize, before: u16, after: u16| {
        let end = length.min(index + usize::from(after) + 1);
        (index.saturating_sub(before.into()), end)
    };
    let compute_span = |index| {
        let forward_bounds = compute_bounds(index, before, after);
        let (start, end) = if is_adjoint {
            compute_bounds(index, after, before)
        } else {
            forward_bounds
        };
        (
            start,
            end,
            1.0 / (forward_bounds.1 - forward_bounds.0) as f32,
        )
    };
    (0..length).map(compute_span).collect()
}

#[simd]
fn apply_box_filter<S: Simd, const IS_ADJOINT: bool>(
    simd: S,
    values: &mut [f32],
    [rows, columns]: [usize; 2],
    pooling_radii: &[PoolingRadii],
) {
    let (values, group_count, stride) = (as_vectors_mut(values), pooling_radii.len(), columns + 1);
    let mut table = AlignedVec::zeros((rows + 1) * stride * LANES);
    for (group, &[above, below, horizontal]) in pooling_radii.iter().enumerate() {
        if [above, below, horizontal] == [0; 3] {
            continue;
        }
        let row_spans = compute_box_spans(rows, [above, below], IS_ADJOINT);
        let column_spans = compute_box_spans(columns, [horizontal; 2], IS_ADJOINT);
        let sums = as_vectors_mut(&mut table);
        for y in 0..rows {
            let mut row_sum = f32x16::splat(simd, 0.0);
            for x in 0..columns {
                let value = load_vector(simd, &values[(y * columns + x) * group_count + group]);
                row_sum += if IS_ADJOINT {
                    value * (row_spans[y].2 * column_spans[x].2)
                } else {
                    value
                };
                let index = y * stride + x + 1;
                (row_sum + load_vector(simd, &sums[index])).store_slice(&mut sums[index + stride]);
            }
        }
        let sums = as_vectors(&table);
        for (y, &(top, bottom, y_weight)) in row_spans.iter().enumerate() {
            let (upper, lower) = (&sums[top * stride..], &sums[bottom * stride..]);
            for (x, &(left, right, x_weight)) in column_spans.iter().enumerate() {
                let sum = (load_vector(simd, &lower[right]) - load_vector(simd, &lower[left]))
                    - (load_vector(simd, &upper[right]) - load_vector(simd, &upper[left]));
                let value = if IS_ADJOINT {
                    sum
                } else {
                    sum * (y_weight * x_weight)
                };
                value.store_slice(&mut values[(y * columns + x) * group_count + group]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn pooling_equals_box_mean_and_backpropagation_is_its_adjoint(
            rows in 1..7usize, columns in 1..7usize, radii in [0..8u16, 0..8u16, 0..8u16],
        ) {
            let generate_wave = |frequency: f32| (0..rows * columns * LANES).map(move |n| (frequency * n as f32).sin());
            let (values, output_gradients): (Vec<_>, Vec<_>) = (generate_wave(0.7).collect(), generate_wave(1.9).collect());
            let [above, below, horizontal] = radii.map(usize::from);
            for level in isa::detect_levels() {
                let (mut pooled, mut input_gradients) = (values.clone(), output_gradients.clone());
                isa::with_level(level, || pool_means(&mut pooled, [rows, columns], &[radii]));
                isa::with_level(level, || backpropagate_pooling(&mut input_gradients, [rows, columns], &[radii]));
                for (index, actual) in pooled.iter().enumerate() {
                    let (y, x) = (index / LANES / columns, index / LANES % columns);
                    let box_values: Vec<_> = (0..rows * columns)
                        .filter(|cell| (cell / columns + above >= y) && (cell / columns <= y + below))
                        .filter(|cell| (cell % columns).abs_diff(x) <= horizontal)
                        .map(|cell| values[cell * LANES + index % LANES])
                        .collect();
                    prop_assert!((actual - box_values.iter().sum::<f32>() / box_values.len() as f32).abs() < 1e-4);
                }
                let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
                prop_assert!((dot(&pooled, &output_gradients) - dot(&values, &input_gradients)).abs() < 1e-3);
            }
        }
    }
}
