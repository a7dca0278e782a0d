//! Vector mathematics, for use inside `#[simd]` functions.

use fearless_simd::{f32x16, i32x16, prelude::*};

use crate::LANES;

/// Loads sixteen values into a SIMD vector.
#[inline(always)]
pub fn load_vector<S: Simd>(simd: S, values: &[f32; LANES]) -> f32x16<S> {
    f32x16::from_slice(simd, values)
}

/// Views `values` as arrays of [`LANES`] elements, ignoring the remainder.
#[inline(always)]
pub fn as_vectors<T>(values: &[T]) -> &[[T; LANES]] {
    values.as_chunks().0
}

/// The mutable form of [`as_vectors`].
#[inline(always)]
pub fn as_vectors_mut<T>(values: &mut [T]) -> &mut [[T; LANES]] {
    values.as_chunks_mut().0
}

/// 1.5·2²³. Adding it to a value of magnitude below 2²² rounds that value to an integer, which is
/// stored in the low mantissa bits of the sum.
pub const ROUNDING_BIAS: f32 = 12_582_912.0;

/// 2ˣ with a relative error below 3·10⁻⁷. `x` is clamped to ±100, so that products of results avoid
/// slow subnormal numbers.
#[inline(always)]
pub fn exp2<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    exp2_unclamped(x.max(-100.0).min(100.0))
}

/// [`exp2`] for arguments known to lie within ±125.
#[inline(always)]
pub fn exp2_unclamped<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let shifted = x + ROUNDING_BIAS;
    let fraction = x - (shifted - ROUNDING_BIAS);
    // Minimax polynomial for 2ᶠ on [−½, ½].
    let power = fraction
        .mul_add(0.001_326_472_7, 0.009_671_513)
        .mul_add(fraction, 0.055_507_336)
        .mul_add(fraction, 0.240_222_42)
        .mul_add(fraction, std::f32::consts::LN_2 - 2e-7)
        .mul_add(fraction, 1.0);
    (power.bitcast::<i32x16<S>>() + (shifted.bitcast::<i32x16<S>>() << 23)).bitcast()
}

/// log₂ x for normal, positive x.
#[inline(always)]
pub fn log2<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let bits = x.bitcast::<i32x16<S>>();
    let exponent = (bits - std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa: f32x16<S> = (bits - (exponent << 23)).bitcast();
    // ln m = 2 artanh((m − 1)/(m + 1)), whose series is short for m in [√½, √2].
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let square = ratio * ratio;
    let series = square
        .mul_add(1.0 / 7.0, 1.0 / 5.0)
        .mul_add(square, 1.0 / 3.0)
        .mul_add(square, 1.0);
    (series * ratio).mul_add(
        2.0 * std::f32::consts::LOG2_E,
        exponent.to_float::<f32x16<S>>(),
    )
}

/// Returns a vector whose lane k is the sum of `vectors[k]`, or its product if `MULTIPLY`. This
/// takes a third of the instructions of sixteen separate reductions.
#[inline(always)]
pub fn reduce_vectors<S: Simd, const MULTIPLY: bool>(mut vectors: [f32x16<S>; LANES]) -> f32x16<S> {
    for pair_count in [8, 4, 2, 1] {
        for pair in 0..pair_count {
            let (even, odd) = vectors[2 * pair].deinterleave(vectors[2 * pair + 1]);
            vectors[pair] = if MULTIPLY { even * odd } else { even + odd };
        }
    }
    vectors[0]
}

/// Σ aᵢbᵢ over slices of equal length.
#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    compute_dot_products(simd, [a], b)[0]
}

/// Returns the [`dot`] product of each of `rows` with `shared`, loading `shared` only once.
#[inline(always)]
pub(crate) fn compute_dot_products<S: Simd, const COUNT: usize>(
    simd: S,
    rows: [&[f32]; COUNT],
    shared: &[f32],
) -> [f32; COUNT] {
    let (pairs, remainder) = shared.as_chunks::<{ 2 * LANES }>();
    let mut row_pairs = [pairs; COUNT];
    for row in 0..COUNT {
        row_pairs[row] = &rows[row].as_chunks().0[..pairs.len()];
    }
    let mut sums = [[f32x16::splat(simd, 0.0); 2]; COUNT];
    for (index, pair) in pairs.iter().enumerate() {
        for half in 0..2 {
            let shared = load_vector(simd, &as_vectors(pair)[half]);
            for row in 0..COUNT {
                let values = load_vector(simd, &as_vectors(&row_pairs[row][index])[half]);
                sums[row][half] = values.mul_add(shared, sums[row][half]);
            }
        }
    }
    let mut products = [0.0; COUNT];
    for row in 0..COUNT {
        let row_remainder = &rows[row][shared.len() - remainder.len()..];
        let remainder: f32 = row_remainder
            .iter()
            .zip(remainder)
            .map(|(a, b)| a * b)
            .sum();
        products[row] = (sums[row][0] + sums[row][1]).reduce_sum() + remainder;
    }
    products
}

/// `target += factor · values`.
#[inline(always)]
pub fn add_scaled<S: Simd>(simd: S, target: &mut [f32], factor: f32, values: &[f32]) {
    let (target_vectors, target_remainder) = target.as_chunks_mut::<LANES>();
    let (value_vectors, value_remainder) = values.as_chunks::<LANES>();
    for (target, values) in target_vectors.iter_mut().zip(value_vectors) {
        load_vector(simd, values)
            .mul_add(factor, load_vector(simd, target))
            .store_slice(target);
    }
    for (target, value) in target_remainder.iter_mut().zip(value_remainder) {
        *target += factor * value;
    }
}

/// Returns the minimum and maximum of `values`, or (∞, −∞) if it is empty.
#[inline(always)]
pub fn find_min_max<S: Simd>(simd: S, values: &[f32]) -> (f32, f32) {
    let (vectors, remainder) = values.as_chunks::<LANES>();
    let mut min = f32x16::splat(simd, f32::INFINITY);
    let mut max = -min;
    for values in vectors {
        min = min.min(load_vector(simd, values));
        max = max.max(load_vector(simd, values));
    }
    let initial = (min.reduce_min(), max.reduce_max());
    remainder.iter().fold(initial, |(min, max), &value| {
        (min.min(value), max.max(value))
    })
}

/// Returns the index of the first maximum, or `None` if `values` is empty.
#[inline(always)]
pub fn find_argmax<S: Simd>(simd: S, values: &[f32]) -> Option<usize> {
    let max = find_min_max(simd, values).1;
    let mut start = 0;
    for chunk in as_vectors(values) {
        if load_vector(simd, chunk).simd_eq(max).any_true() {
            break;
        }
        start += LANES;
    }
    values[start..]
        .iter()
        .position(|&value| value == max)
        .map(|index| start + index)
}

/// Returns the factors that map `sums` to their square roots, scaled so that each of `region_count`
/// equal parts has the same L2 norm and the whole vector has norm 1.
pub fn compute_hellinger_gains(sums: &[f32], region_count: usize) -> Vec<f32> {
    /// Keeps the gain of a zero sum finite.
    const MIN_PRODUCT: f32 = 1e-30;
    let mut gains = Vec::with_capacity(sums.len());
    for region in sums.chunks_exact(sums.len() / region_count) {
        let total = region.iter().sum::<f32>() * region_count as f32;
        gains.extend(
            region
                .iter()
                .map(|sum| 1.0 / (sum * total).max(MIN_PRODUCT).sqrt()),
        );
    }
    gains
}

/// The scalar form of [`find_argmax`], for any ordered type. Returns 0 if `values` is empty.
pub fn find_first_argmax<T: PartialOrd>(values: &[T]) -> usize {
    let select_larger = |best: usize, index| {
        if values[index] > values[best] {
            index
        } else {
            best
        }
    };
    (1..values.len()).fold(0, select_larger)
}
